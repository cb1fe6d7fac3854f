# A cluster on OpenStack that moves to a new image one server at a time. See docs/provider.md.
#
# Both providers take their credentials from OS_* variables or clouds.yaml. The image runs lameduck with an
# [openstack] table in its config.

terraform {
  required_providers {
    openstack = { source = "terraform-provider-openstack/openstack" }
    lameduck  = { source = "lameduck.example/lameduck/lameduck" }
  }
}

variable "image_id" {
  type = string
}

variable "flavor_id" {
  type = string
}

variable "network_id" {
  type = string
}

variable "servers" {
  type    = number
  default = 3
}

# Left to itself, the OpenStack provider rebuilds a server in place for a new image, and no gate runs.
resource "terraform_data" "image" {
  input = var.image_id
}

resource "openstack_compute_instance_v2" "node" {
  count = var.servers

  name      = "node-${count.index}"
  image_id  = var.image_id
  flavor_id = var.flavor_id

  network {
    uuid = var.network_id
  }

  lifecycle {
    create_before_destroy = true
    replace_triggered_by  = [terraform_data.image]
  }
}

resource "lameduck_gate" "node" {
  count = var.servers

  server_id      = openstack_compute_instance_v2.node[count.index].id
  mailbox        = "openstack"
  group          = "node"
  max_concurrent = 1

  # Name volume attachments and pool members in `depends_on`, so that they outlive the drain.

  lifecycle {
    create_before_destroy = true
  }
}
