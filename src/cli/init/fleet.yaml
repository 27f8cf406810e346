# yaml-language-server: $schema=./{schema}
apiVersion: fleetup/v1

# One entry for each context of your kubeconfig. Delete those that fleetup should leave alone, and label the rest,
# as in `labels: {{env: prod, region: eu}}`. Upgrades start in this order.
clusters:
{clusters}

# windows:                     # without windows, upgrades may start at any time
#   - {{name: nights, days: [Mon, Tue, Wed, Thu], from: "22:00", to: "04:00", timezone: Europe/Berlin}}

rollouts:
{rollouts}
