apiVersion: v2
name: tierfed
description: A tierfed cloud and its edges, as replicas on PostgreSQL and S3.
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
