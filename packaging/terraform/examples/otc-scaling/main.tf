# A scaling group whose machines drain on scale-in, and are replaced when its configuration changes.
#
# `terraform destroy` deletes the hook first. So beforehand, set the group's minimum and expected instances to 0 in
# the console, and wait until it is empty.

terraform {
  required_version = ">= 1.4"

  required_providers {
    opentelekomcloud = {
      source  = "opentelekomcloud/opentelekomcloud"
      version = ">= 1.36.22"
    }
  }
}

locals {
  name = "web"

  # The group goes by name: its id would make the configuration depend on the group that depends on it.
  config = <<-TOML
    timeout = "30m"

    [otc_scaling]
    group = "${local.name}"
    clouds_file = "clouds.yaml"

    [[step]]
    name = "clients-gone"
    connections = { port = 8080 }
  TOML

  # The machine knows its own region and project.
  clouds = yamlencode({ clouds = { otc = { auth = { ak = var.access_key, sk = var.secret_key } } } })
}

resource "opentelekomcloud_identity_role_v3" "drain" {
  display_name  = "lameduck-${local.name}"
  description   = "Lets a machine find its lifecycle hook and answer it"
  display_layer = "project"

  statement {
    effect = "Allow"
    action = [
      "as:groups:list",
      "as:instances:list",
      "as:lifecycleHooks:list",
      "as:instanceHooks:list",
      "as:instanceHooks:action",
    ]
  }
}

data "opentelekomcloud_identity_project_v3" "current" {}

resource "opentelekomcloud_identity_role_assignment_v3" "drain" {
  group_id   = var.user_group_id
  project_id = data.opentelekomcloud_identity_project_v3.current.id
  role_id    = opentelekomcloud_identity_role_v3.drain.id
}

resource "opentelekomcloud_as_configuration_v1" "web" {
  scaling_configuration_name = local.name

  instance_config {
    image    = var.image_id
    flavor   = var.flavor
    key_name = var.key_name

    user_data = "#cloud-config\n${yamlencode({
      write_files = [
        { path = "/etc/lameduck/config.toml", content = local.config },
        { path = "/etc/lameduck/clouds.yaml", content = local.clouds, permissions = "0600" },
      ]
      runcmd = ["systemctl restart --no-block lameduck"]
    })}"

    disk {
      size        = 20
      volume_type = "SSD"
      disk_type   = "SYS"
    }
  }

  lifecycle {
    create_before_destroy = true
  }
}

resource "opentelekomcloud_as_group_v1" "web" {
  scaling_group_name       = local.name
  scaling_configuration_id = opentelekomcloud_as_configuration_v1.web.id
  min_instance_number      = 2
  desire_instance_number   = 3
  max_instance_number      = 6
  vpc_id                   = var.vpc_id
  delete_publicip          = true
  delete_instances         = "yes"

  networks {
    id = var.network_id
  }

  security_groups {
    id = var.security_group_id
  }

  lifecycle {
    # Scaling policies own the size, and an interrupted roll resumes from its tag.
    ignore_changes = [desire_instance_number, tags["lameduck-roll"]]
  }

  # The role must outlive the machines.
  depends_on = [opentelekomcloud_identity_role_assignment_v3.drain]
}

# A hook needs a topic, though nothing has to subscribe to it.
resource "opentelekomcloud_smn_topic_v2" "hooks" {
  name = "${local.name}-hooks"
}

resource "opentelekomcloud_as_lifecycle_hook_v1" "drain" {
  scaling_lifecycle_hook_name = "lameduck"
  scaling_lifecycle_hook_type = "INSTANCE_TERMINATING"
  scaling_group_id            = opentelekomcloud_as_group_v1.web.id
  notification_topic_urn      = opentelekomcloud_smn_topic_v2.hooks.topic_urn

  # How long a machine whose agent is dead holds up the group. A live agent extends it.
  default_timeout = 300
  default_result  = "ABANDON"
}
