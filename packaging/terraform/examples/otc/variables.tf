variable "members" {
  description = "How many servers to run."
  type        = number
  default     = 3
}

variable "image_id" {
  description = "An image with systemd, cloud-init and curl."
  type        = string
}

variable "flavor_id" {
  type = string
}

variable "network_id" {
  type = string
}

variable "lameduck_url" {
  description = "Where the servers can download the lameduck binary."
  type        = string
}

variable "lameduck_sha256" {
  description = "The binary's checksum."
  type        = string
}
