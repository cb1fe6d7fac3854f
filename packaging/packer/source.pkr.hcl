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
  description = "A network that Packer can reach."
  type        = string
}

variable "ssh_username" {
  type    = string
  default = "debian"
}

source "openstack" "base" {
  source_image_name = var.base_image
  flavor            = var.flavor
  networks          = [var.network_id]
  ssh_username      = var.ssh_username
  image_name        = "lameduck-${formatdate("YYYYMMDD-hhmm", timestamp())}"
}
