variable "url" {
  description = "Where the machine downloads the lameduck binary."
  type        = string

  validation {
    condition     = can(regex("^https?://", var.url)) && !can(regex("^[^?]*\\.(deb|rpm|tar\\.gz)(\\?|$)", var.url))
    error_message = "Give the http or https address of the plain lameduck binary, not of a package."
  }
}

variable "sha256" {
  description = "The binary's SHA-256, as in SHA256SUMS."
  type        = string

  validation {
    condition     = can(regex("^[0-9a-fA-F]{64}$", trimspace(var.sha256)))
    error_message = "Give the 64 hex digits that sha256sum prints."
  }
}

variable "config" {
  description = "The text of config.toml."
  type        = string
  default     = ""
  nullable    = false
}

variable "files" {
  description = "The text of other files, by their path below /etc/lameduck, such as steps.d/10-flush. Those that start with #! are executable."
  type        = map(string)
  default     = {}
  nullable    = false

  validation {
    condition     = alltrue([for name in keys(var.files) : name != "config.toml" && !can(regex("^/|(^|/)\\.\\.(/|$)", name))])
    error_message = "Give each path from /etc/lameduck down, without .., and give config.toml as config."
  }
}

variable "size_limit" {
  description = "Warn if the user_data is larger than this many bytes. The default is AWS's limit, the smallest; Open Telekom Cloud's is 32768, and OpenStack's 49149."
  type        = number
  default     = 16384
  nullable    = false
}
