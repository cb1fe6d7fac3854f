# An Auto Scaling group whose machines drain on scale-in, on an instance refresh and on `terraform destroy`.

terraform {
  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = ">= 5.32"
    }
  }
}

variable "name" {
  type    = string
  default = "web"
}

variable "ami" {
  description = "An image with cloud-init and the lameduck binary."
  type        = string
}

variable "subnet_ids" {
  description = "Subnets that reach the Auto Scaling API. If their NAT gateway is in the same configuration, add it and its routes to the group's depends_on."
  type        = list(string)
}

locals {
  # Name your own units: one that does not exist fails the drain.
  config = <<-TOML
    timeout = "10m"

    [aws]
    hook = "lameduck"

    [[step]]
    name = "app"
    stop_units = ["app.service"]
  TOML
}

resource "aws_iam_role" "machine" {
  name = var.name
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

# The group is named by text. A reference to it would have this policy destroyed before the machines that need it.
resource "aws_iam_role_policy" "lameduck" {
  name = "lameduck"
  role = aws_iam_role.machine.id
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      {
        Effect   = "Allow"
        Action   = ["autoscaling:DescribeAutoScalingInstances", "autoscaling:DescribeLifecycleHooks"]
        Resource = "*"
      },
      {
        Effect   = "Allow"
        Action   = ["autoscaling:RecordLifecycleActionHeartbeat", "autoscaling:CompleteLifecycleAction"]
        Resource = "arn:*:autoscaling:*:*:autoScalingGroup:*:autoScalingGroupName/${var.name}"
      },
    ]
  })
}

resource "aws_iam_instance_profile" "machine" {
  name = var.name
  role = aws_iam_role.machine.name
}

resource "aws_launch_template" "machine" {
  name          = var.name
  image_id      = var.ami
  instance_type = "t3.small"

  user_data = base64encode("#cloud-config\n${yamlencode({
    write_files = [{ path = "/etc/lameduck/config.toml", content = local.config }]
    runcmd      = [["lameduck", "install"]]
  })}")

  iam_instance_profile {
    arn = aws_iam_instance_profile.machine.arn
  }

  metadata_options {
    http_endpoint = "enabled"
    http_tokens   = "required"
  }
}

resource "aws_autoscaling_group" "machines" {
  name                = var.name
  min_size            = 2
  max_size            = 4
  vpc_zone_identifier = var.subnet_ids

  # A forced deletion skips the hook.
  force_delete = false

  launch_template {
    id      = aws_launch_template.machine.id
    version = aws_launch_template.machine.latest_version
  }

  # Without this, a new image or config reaches no running machine. Terraform starts the refresh and does not wait for it.
  instance_refresh {
    strategy = "Rolling"

    preferences {
      min_healthy_percentage = 100
      max_healthy_percentage = 150
    }
  }

  # A separate aws_autoscaling_lifecycle_hook would be destroyed before the group, and the last machines would not drain.
  # A change to this block replaces the whole group.
  initial_lifecycle_hook {
    name                 = "lameduck"
    lifecycle_transition = "autoscaling:EC2_INSTANCE_TERMINATING"
    # How long a dead machine delays its own removal. Heartbeats hold a live one for 100 times as long.
    heartbeat_timeout = 120
    default_result    = "ABANDON"
  }

  timeouts {
    delete = "20m"
  }

  depends_on = [aws_iam_role_policy.lameduck]
}
