# An instance that drains before it is stopped or deleted. The agent needs no service account and no role.

terraform {
  required_providers {
    google-beta = {
      source  = "hashicorp/google-beta"
      version = ">= 6.22"
    }
  }
}

variable "project" {
  type = string
}

variable "zone" {
  type = string
}

variable "subnetwork" {
  type = string
}

variable "image" {
  description = "An image with cloud-init and the lameduck binary."
  type        = string
}

locals {
  # Name your own units: one that does not exist fails the drain.
  config = <<-TOML
    timeout = "14m"

    [gcp]

    [[step]]
    name = "app"
    stop_units = ["app.service"]
  TOML
}

resource "google_compute_instance" "machine" {
  provider     = google-beta
  name         = "web-1"
  project      = var.project
  zone         = var.zone
  machine_type = "e2-small"

  # Part of the instance, so it lasts as long as the instance does. The agent ends the period by powering off.
  scheduling {
    graceful_shutdown {
      enabled = true

      max_duration {
        seconds = 900
      }
    }
  }

  metadata = {
    enable-guest-attributes = "TRUE"

    # cloud-init applies this once. A change is made in place, and reaches only a new instance.
    user-data = "#cloud-config\n${yamlencode({
      write_files = [{ path = "/etc/lameduck/config.toml", content = local.config }]
      runcmd      = [["lameduck", "install"]]
    })}"
  }

  boot_disk {
    initialize_params {
      image = var.image
    }
  }

  network_interface {
    subnetwork = var.subnetwork
  }

  timeouts {
    delete = "25m"
  }
}
