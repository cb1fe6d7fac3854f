terraform {
  required_providers {
    opentelekomcloud = {
      source = "opentelekomcloud/opentelekomcloud"
    }
  }
}

# Credentials come from OS_CLOUD, or from OS_AUTH_URL, OS_PROJECT_NAME, OS_ACCESS_KEY and OS_SECRET_KEY.
# The gate finds them there too.
provider "opentelekomcloud" {}

module "user_data" {
  source = "../../user-data"
  config = file("${path.module}/lameduck.toml")
  url    = var.lameduck_url
  sha256 = var.lameduck_sha256
}

resource "opentelekomcloud_compute_instance_v2" "member" {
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

resource "opentelekomcloud_blockstorage_volume_v2" "data" {
  count = var.members
  name  = "member-${count.index}-data"
  size  = 20
}

resource "opentelekomcloud_compute_volume_attach_v2" "data" {
  count       = var.members
  instance_id = opentelekomcloud_compute_instance_v2.member[count.index].id
  volume_id   = opentelekomcloud_blockstorage_volume_v2.data[count.index].id
}

module "gate" {
  source    = "../../gate"
  count     = var.members
  server_id = opentelekomcloud_compute_instance_v2.member[count.index].id
  region    = opentelekomcloud_compute_instance_v2.member[count.index].region

  # What is listed here outlives the drain. Add pool members, floating IP associations and router interfaces.
  depends_on = [opentelekomcloud_compute_volume_attach_v2.data]
}
