terraform {
  required_version = ">= 1.4"
}

locals {
  machine = {
    openstack = { LAMEDUCK_SERVER = var.server_id, LAMEDUCK_REGION = var.region, LAMEDUCK_CLOUD = var.cloud }
    aws       = { LAMEDUCK_INSTANCE = var.server_id, LAMEDUCK_REGION = var.region }
    azure     = { LAMEDUCK_INSTANCE = var.name }
    gcp       = { LAMEDUCK_INSTANCE = var.name, LAMEDUCK_ZONE = var.zone, LAMEDUCK_PROJECT = var.project }
    etcd      = { LAMEDUCK_NAME = var.name, LAMEDUCK_GROUP = var.group }
    consul    = { LAMEDUCK_NAME = var.name, LAMEDUCK_GROUP = var.group }
  }

  options = {
    LAMEDUCK_SERVER_ID   = var.server_id
    LAMEDUCK_KIND        = var.kind
    LAMEDUCK_TEARDOWN    = var.teardown
    LAMEDUCK_THEN        = var.then
    LAMEDUCK_IF_OFF      = var.if_off
    LAMEDUCK_IF_SILENT   = var.if_silent
    LAMEDUCK_ACK_TIMEOUT = var.ack_timeout
    LAMEDUCK_OFF_TIMEOUT = var.off_timeout
    LAMEDUCK_TIMEOUT     = var.timeout

    # Left over in a shell, one of these would let a destroy pass without a drain.
    LAMEDUCK_PROBE  = false
    LAMEDUCK_CANCEL = false
    LAMEDUCK_STATUS = false
  }

  # What is null stays unset, so Terraform's own environment can supply it at destroy time.
  environment = {
    for name, value in merge(var.environment, local.options, local.machine[var.target]) :
    name => tostring(value) if value != null
  }

  places = "${path.root}/.terraform/lameduck-places"
}

# A cloud answers "not found" for a machine in another account, project or region too. So the gate is told where the
# machine was seen. A provisioner has no output, so that place goes through a file into the state.
resource "terraform_data" "locate" {
  count = var.probe && contains(["openstack", "aws", "azure", "gcp"], var.target) ? 1 : 0

  triggers_replace = [var.server_id, var.target, local.machine[var.target], var.environment]

  # A failure must not keep the gate from being created. The probe reports it.
  provisioner "local-exec" {
    interpreter = [var.binary, "gate"]
    command     = var.target
    environment = merge(local.environment, { LAMEDUCK_STATUS = "true", LAMEDUCK_SAVE_PLACE = "${local.places}/${self.id}" })
    quiet       = true
    on_failure  = continue
  }
}

resource "terraform_data" "place" {
  count = length(terraform_data.locate)

  triggers_replace = terraform_data.locate[0].id

  # For a machine that was never found, "not found" passes nowhere.
  input = try(file("${local.places}/${terraform_data.locate[0].id}"), "unknown")

  # A later run may be in another working directory, which lacks the file.
  lifecycle {
    ignore_changes = [input]
  }
}

resource "terraform_data" "gate" {
  # Only the machine belongs here: replacing the gate drains it.
  triggers_replace = { lameduck_gate = var.server_id }

  # A destroy-time provisioner can read nothing but `self`.
  input = {
    binary      = var.binary
    target      = var.target
    environment = merge(local.environment, { for place in terraform_data.place : "LAMEDUCK_SEEN_IN" => place.input })
  }

  lifecycle {
    precondition {
      condition     = var.name != null || contains(["openstack", "aws"], var.target)
      error_message = "The azure, gcp, etcd and consul targets find a machine by `name`."
    }
  }

  # No shell comes between, so no value is ever shell text. On Ctrl-C, Terraform kills the gate at once.
  provisioner "local-exec" {
    when        = destroy
    interpreter = [self.input.binary, "gate"]
    command     = self.input.target
    environment = merge(self.input.environment, { LAMEDUCK_GATE_ID = self.id, LAMEDUCK_WITHDRAW_IF_KILLED = "true" })
    quiet       = true
  }
}

# A failed provisioner taints its resource, and Terraform skips a tainted gate. So the probe is a resource of its own.
resource "terraform_data" "probe" {
  count = var.probe ? 1 : 0

  # Each new way to the machine is proved.
  triggers_replace = [terraform_data.gate.id, var.target, local.machine[var.target], var.environment]

  provisioner "local-exec" {
    interpreter = [var.binary, "gate"]
    command     = var.target
    quiet       = true
    environment = merge(local.environment, {
      LAMEDUCK_PROBE       = "true"
      LAMEDUCK_ACK_TIMEOUT = var.probe_timeout
      LAMEDUCK_GATE_ID     = terraform_data.gate.id
    })
  }
}
