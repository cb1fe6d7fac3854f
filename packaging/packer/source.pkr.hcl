# The machine to build on, with credentials from the usual OS_* variables.
# For another cloud, replace this file, and name its source in build.pkr.hcl.

packer {
  required_plugins {
    openstack = {
      source  = "github.com/hashicorp/openstack"
      version = "~> 1"
    }
  }
}

variable "base_image" {
  description = "The name of the image to start from."
  type        = string
}

variable "flavor" {
  type = string
}

variable "network_id" {
  description = "A network that Packer can reach, directly or through floating_ip_network."
  type        = string
}

variable "floating_ip_network" {
  description = "The name or id of an external network, if the machine needs a floating address."
  type        = string
  default     = ""
}

variable "security_group" {
  description = "The name of a group that lets Packer in on port 22. A project's default group starts without that rule."
  type        = string
  default     = "default"
}

variable "ssh_username" {
  type    = string
  default = "debian"
}

source "openstack" "base" {
  source_image_name   = var.base_image
  flavor              = var.flavor
  networks            = [var.network_id]
  floating_ip_network = var.floating_ip_network
  security_groups     = [var.security_group]
  ssh_username        = var.ssh_username
  image_name          = "lameduck-${formatdate("YYYYMMDD-hhmm", timestamp())}"

  # Otherwise Packer's temporary key stays authorized in the image.
  ssh_clear_authorized_keys = true
}
