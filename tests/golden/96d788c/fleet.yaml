{
  "clusters": [
    {
      "kubeconfig": "/proc/self/cwd/aborted.kubeconfig",
      "labels": {
        "env": "aborted",
        "namespace": "golden-aborted"
      },
      "name": "aborted"
    },
    {
      "kubeconfig": "/proc/self/cwd/ahead.kubeconfig",
      "labels": {
        "env": "ahead",
        "namespace": "golden-ahead"
      },
      "name": "ahead"
    },
    {
      "kubeconfig": "/proc/self/cwd/back.kubeconfig",
      "labels": {
        "env": "back",
        "namespace": "golden-back"
      },
      "name": "back"
    },
    {
      "kubeconfig": "/proc/self/cwd/current.kubeconfig",
      "labels": {
        "env": "current",
        "namespace": "golden-current"
      },
      "name": "current"
    },
    {
      "kubeconfig": "/proc/self/cwd/deferred.kubeconfig",
      "labels": {
        "env": "deferred",
        "namespace": "golden-deferred"
      },
      "name": "deferred"
    },
    {
      "kubeconfig": "/proc/self/cwd/done.kubeconfig",
      "labels": {
        "env": "done",
        "namespace": "golden-done"
      },
      "name": "done"
    },
    {
      "kubeconfig": "/proc/self/cwd/exited.kubeconfig",
      "labels": {
        "env": "exited",
        "namespace": "golden-exited"
      },
      "name": "exited"
    },
    {
      "kubeconfig": "/proc/self/cwd/forward.kubeconfig",
      "labels": {
        "env": "forward",
        "namespace": "golden-forward"
      },
      "name": "forward"
    },
    {
      "kubeconfig": "/proc/self/cwd/held.kubeconfig",
      "labels": {
        "env": "held",
        "namespace": "golden-held"
      },
      "name": "held"
    },
    {
      "kubeconfig": "/proc/self/cwd/overdue.kubeconfig",
      "labels": {
        "env": "overdue",
        "namespace": "golden-overdue"
      },
      "name": "overdue"
    },
    {
      "kubeconfig": "/proc/self/cwd/paused.kubeconfig",
      "labels": {
        "env": "paused",
        "namespace": "golden-paused"
      },
      "name": "paused"
    },
    {
      "kubeconfig": "/proc/self/cwd/recalled.kubeconfig",
      "labels": {
        "env": "recalled",
        "namespace": "golden-recalled"
      },
      "name": "recalled"
    },
    {
      "kubeconfig": "/proc/self/cwd/recalling.kubeconfig",
      "labels": {
        "env": "recalling",
        "namespace": "golden-recalling"
      },
      "name": "recalling"
    },
    {
      "kubeconfig": "/proc/self/cwd/recheck.kubeconfig",
      "labels": {
        "env": "recheck",
        "namespace": "golden-recheck"
      },
      "name": "recheck"
    },
    {
      "kubeconfig": "/proc/self/cwd/reverting.kubeconfig",
      "labels": {
        "env": "reverting",
        "namespace": "golden-reverting"
      },
      "name": "reverting"
    },
    {
      "kubeconfig": "/proc/self/cwd/rolledback.kubeconfig",
      "labels": {
        "env": "rolledback",
        "namespace": "golden-rolledback"
      },
      "name": "rolledback"
    },
    {
      "kubeconfig": "/proc/self/cwd/running.kubeconfig",
      "labels": {
        "env": "running",
        "namespace": "golden-running"
      },
      "name": "running"
    },
    {
      "kubeconfig": "/proc/self/cwd/soak-canary.kubeconfig",
      "labels": {
        "env": "soak",
        "namespace": "golden-soak-canary"
      },
      "name": "soak-canary"
    },
    {
      "kubeconfig": "/proc/self/cwd/soak-last.kubeconfig",
      "labels": {
        "env": "soak",
        "namespace": "golden-soak-last"
      },
      "name": "soak-last"
    },
    {
      "kubeconfig": "/proc/self/cwd/soak-prod.kubeconfig",
      "labels": {
        "env": "soak",
        "namespace": "golden-soak-prod"
      },
      "name": "soak-prod"
    },
    {
      "kubeconfig": "/proc/self/cwd/soak-skipped.kubeconfig",
      "labels": {
        "env": "soak",
        "namespace": "golden-soak-skipped"
      },
      "name": "soak-skipped"
    },
    {
      "kubeconfig": "/proc/self/cwd/soakfailed.kubeconfig",
      "labels": {
        "env": "soakfailed",
        "namespace": "golden-soakfailed"
      },
      "name": "soakfailed"
    },
    {
      "kubeconfig": "/proc/self/cwd/stabilizing.kubeconfig",
      "labels": {
        "env": "stabilizing",
        "namespace": "golden-stabilizing"
      },
      "name": "stabilizing"
    },
    {
      "kubeconfig": "/proc/self/cwd/stuck.kubeconfig",
      "labels": {
        "env": "stuck",
        "namespace": "golden-stuck"
      },
      "name": "stuck"
    },
    {
      "kubeconfig": "/proc/self/cwd/tidying.kubeconfig",
      "labels": {
        "env": "tidying",
        "namespace": "golden-tidying"
      },
      "name": "tidying"
    },
    {
      "kubeconfig": "/proc/self/cwd/unanswered.kubeconfig",
      "labels": {
        "env": "unanswered",
        "namespace": "golden-unanswered"
      },
      "name": "unanswered"
    },
    {
      "kubeconfig": "/proc/self/cwd/unsent.kubeconfig",
      "labels": {
        "env": "unsent",
        "namespace": "golden-unsent"
      },
      "name": "unsent"
    },
    {
      "kubeconfig": "/proc/self/cwd/via.kubeconfig",
      "labels": {
        "env": "via",
        "namespace": "golden-via"
      },
      "name": "via"
    }
  ],
  "freezes": [
    {
      "from": "2020-01-01",
      "name": "long",
      "rollouts": [
        "recalled"
      ],
      "to": "2100-01-01"
    }
  ],
  "notifications": [
    {
      "name": "log",
      "rollouts": [
        "rolledback"
      ],
      "webhook": {
        "secretFile": "key",
        "url": "http://webhook.invalid/"
      }
    }
  ],
  "rollouts": [
    {
      "checks": [
        {
          "workloads": {
            "namespace": "golden-current",
            "statefulSets": [
              "cart"
            ]
          }
        }
      ],
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "forward",
      "selector": "env=forward",
      "stableFor": "100ms",
      "version": "2.0.0"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "unsent",
      "selector": "env=unsent",
      "stableFor": "100ms",
      "version": "2.0.0",
      "waves": [
        {
          "approval": true,
          "name": "all"
        }
      ]
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "unanswered",
      "selector": "env=unanswered",
      "stableFor": "100ms",
      "version": "2.0.0",
      "waves": [
        {
          "approval": true,
          "name": "all"
        }
      ]
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "stabilizing",
      "selector": "env=stabilizing",
      "stableFor": "10s",
      "version": "2.0.0"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "tidying",
      "selector": "env=tidying",
      "stableFor": "100ms",
      "version": "2.0.0"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "back",
      "rollback": "auto",
      "selector": "env=back",
      "stableFor": "100ms",
      "version": "2.0.0"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "paused",
      "selector": "env=paused",
      "stableFor": "100ms",
      "version": "2.0.0"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "recalled",
      "selector": "env=recalled",
      "stableFor": "100ms",
      "version": "2.0.0"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "recalling",
      "selector": "env=recalling",
      "stableFor": "100ms",
      "version": "2.0.0"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "reverting",
      "selector": "env=reverting",
      "stableFor": "100ms",
      "version": "1.0.0"
    },
    {
      "driver": {
        "embeddedCluster": {}
      },
      "faultyFor": "200ms",
      "name": "overdue",
      "progressDeadline": "12s",
      "selector": "env=overdue",
      "stableFor": "10s",
      "version": "1.7.0+k8s-1.29"
    },
    {
      "driver": {
        "embeddedCluster": {}
      },
      "faultyFor": "200ms",
      "name": "recheck",
      "progressDeadline": "12s",
      "selector": "env=recheck",
      "stableFor": "10s",
      "version": "1.7.0+k8s-1.29"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "held",
      "selector": "env=held",
      "stableFor": "100ms",
      "version": "2.0.0"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "rolledback",
      "rollback": "auto",
      "selector": "env=rolledback",
      "stableFor": "100ms",
      "version": "2.0.0"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "stuck",
      "rollback": "auto",
      "selector": "env=stuck",
      "stableFor": "100ms",
      "version": "2.0.0"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "soakfailed",
      "progressDeadline": "2s",
      "selector": "env=soakfailed",
      "stableFor": "100ms",
      "version": "2.0.0",
      "waves": [
        {
          "name": "all",
          "soak": "1h"
        }
      ]
    },
    {
      "deferAfter": "1s",
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "maxDeferred": 1,
      "name": "deferred",
      "selector": "env=deferred",
      "stableFor": "100ms",
      "version": "2.0.0"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "aborted",
      "selector": "env=aborted",
      "stableFor": "100ms",
      "upgradeAt": "2100-01-01T00:00:00Z",
      "version": "2.0.0"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "via",
      "selector": "env=via",
      "stableFor": "100ms",
      "version": "2.0.0",
      "via": [
        "1.5.0"
      ],
      "waves": [
        {
          "name": "all",
          "soak": "1h"
        }
      ]
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "done",
      "selector": "env=done",
      "stableFor": "100ms",
      "version": "2.0.0"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "current",
      "selector": "env=current",
      "stableFor": "100ms",
      "version": "1.0.0"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "ahead",
      "selector": "env=ahead",
      "stableFor": "100ms",
      "version": "0.9.0"
    },
    {
      "driver": {
        "statefulSet": {
          "name": "cart",
          "namespace": "{{ cluster.labels.namespace }}"
        }
      },
      "faultyFor": "200ms",
      "name": "soak",
      "selector": "env=soak",
      "stableFor": "100ms",
      "version": "2.0.0",
      "waves": [
        {
          "approval": true,
          "name": "canary",
          "selector": "name=soak-canary",
          "soak": "24s"
        },
        {
          "approval": true,
          "name": "prod",
          "selector": "name in (soak-prod, soak-skipped)"
        },
        {
          "approval": true,
          "name": "last"
        }
      ]
    },
    {
      "driver": {
        "command": {
          "folder": "/proc/self/cwd",
          "timeout": "3000d",
          "upgrade": [
            "sh",
            "-c",
            "echo launched >>launches; while test -e launches -a ! -e go; do sleep 0.1; done; echo upgraded"
          ]
        }
      },
      "faultyFor": "200ms",
      "name": "exited",
      "selector": "env=exited",
      "stableFor": "100ms",
      "version": "v1.34.3"
    },
    {
      "driver": {
        "command": {
          "folder": "/proc/self/cwd",
          "timeout": "3000d",
          "upgrade": [
            "sh",
            "-c",
            "echo launched >>launches; while test -e launches -a ! -e go; do sleep 0.1; done; echo upgraded"
          ]
        }
      },
      "faultyFor": "200ms",
      "name": "running",
      "selector": "env=running",
      "stableFor": "100ms",
      "version": "v1.34.3"
    }
  ]
}
