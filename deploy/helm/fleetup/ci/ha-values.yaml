# Two daemons on PostgreSQL.
replicas: 2
postgres:
  url: {secret: fleetup-postgres}
  password: {secret: fleetup-postgres}
  ca: {secret: postgres-ca}
tokens:
  on-call: {role: operator, secret: fleetup-on-call}
serviceMonitor:
  enabled: true
