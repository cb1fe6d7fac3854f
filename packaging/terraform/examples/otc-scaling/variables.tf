variable "image_id" {
  description = "An image with lameduck installed. Changing it replaces the machines, one at a time."
  type        = string
}

variable "flavor" {
  type    = string
  default = "s3.medium.2"
}

variable "key_name" {
  type = string
}

variable "vpc_id" {
  type = string
}

variable "network_id" {
  type = string
}

variable "security_group_id" {
  type = string
}

variable "user_group_id" {
  description = "An IAM user group with no permissions. It is given the role that the agent needs."
  type        = string
}

variable "access_key" {
  description = "The key of an IAM user who is in that group alone."
  type        = string
}

variable "secret_key" {
  description = "Its secret. It ends up in user_data and in Terraform's state."
  type        = string
  sensitive   = true
}
