# A scale set whose machines drain before they are deleted. The agent needs no identity and no role.

terraform {
  required_providers {
    azurerm = {
      source  = "hashicorp/azurerm"
      version = ">= 3.4"
    }
  }
}

provider "azurerm" {
  features {
    virtual_machine_scale_set {
      # On destroy, the machines then go as in a scale-in, while the set and its notification still exist.
      scale_to_zero_before_deletion = true
      force_delete                  = false

      # Otherwise a new image or config has the provider reimage every machine, which gives no event.
      roll_instances_when_required = false
    }
  }
}

variable "resource_group" {
  type = string
}

variable "location" {
  type = string
}

variable "subnet_id" {
  type = string
}

variable "image_id" {
  description = "An image with cloud-init and the lameduck binary."
  type        = string
}

variable "ssh_public_key" {
  type = string
}

locals {
  # Name your own units: one that does not exist fails the drain.
  config = <<-TOML
    timeout = "14m"

    [azure]

    [[step]]
    name = "app"
    stop_units = ["app.service"]
  TOML
}

resource "azurerm_linux_virtual_machine_scale_set" "machines" {
  name                = "web"
  resource_group_name = var.resource_group
  location            = var.location
  sku                 = "Standard_D2s_v5"
  instances           = 2
  source_image_id     = var.image_id
  admin_username      = "ops"

  # Otherwise Azure boots spare machines, which may join your cluster, and deletes them again.
  overprovision = false

  custom_data = base64encode("#cloud-config\n${yamlencode({
    write_files = [{ path = "/etc/lameduck/config.toml", content = local.config }]
    runcmd      = [["lameduck", "install"]]
  })}")

  # The longest that Azure allows. An approval ends the wait sooner.
  termination_notification {
    enabled = true
    timeout = "PT15M"
  }

  admin_ssh_key {
    username   = "ops"
    public_key = var.ssh_public_key
  }

  os_disk {
    caching              = "ReadWrite"
    storage_account_type = "StandardSSD_LRS"
  }

  network_interface {
    name    = "primary"
    primary = true

    ip_configuration {
      name      = "primary"
      primary   = true
      subnet_id = var.subnet_id
    }
  }
}
