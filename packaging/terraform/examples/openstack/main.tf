terraform {
  required_providers {
    openstack = {
      source = "terraform-provider-openstack/openstack"
    }
  }
}

# Credentials come from OS_CLOUD or the OS_* variables, where the gate finds them too.
provider "openstack" {}

module "user_data" {
  source = "../../user-data"
  config = file("${path.module}/lameduck.toml")
  url    = var.lameduck_url
  sha256 = var.lameduck_sha256
}

resource "openstack_compute_instance_v2" "member" {
  count     = var.members
  name      = "member-${count.index}"
  image_id  = var.image_id
  flavor_id = var.flavor_id
  user_data = module.user_data.cloud_config

  network {
    uuid = var.network_id
  }

  # Otherwise a new config or binary would replace every server.
  lifecycle {
    ignore_changes = [user_data]
  }
}

resource "openstack_blockstorage_volume_v3" "data" {
  count = var.members
  name  = "member-${count.index}-data"
  size  = 20
}

resource "openstack_compute_volume_attach_v2" "data" {
  count       = var.members
  instance_id = openstack_compute_instance_v2.member[count.index].id
  volume_id   = openstack_blockstorage_volume_v3.data[count.index].id
}

module "gate" {
  source    = "../../gate"
  count     = var.members
  server_id = openstack_compute_instance_v2.member[count.index].id
  region    = openstack_compute_instance_v2.member[count.index].region

  # What is listed here outlives the drain. Add pool members, floating IP associations and router interfaces.
  depends_on = [openstack_compute_volume_attach_v2.data]
}
