# A Strimzi Kafka. Before Strimzi 0.49, the apiVersion is kafka.strimzi.io/v1beta2.
# Checked against the Kafka CRD of strimzi/strimzi-kafka-operator.
rollouts:
  - name: kafka
    version: 4.1.0
    # Strimzi reports nothing until every broker has rolled.
    progressDeadline: 2h
    driver:
      resource:
        apiVersion: kafka.strimzi.io/v1
        kind: Kafka
        namespace: kafka
        name: events
        field: spec.kafka.version
        running: self.status.kafkaVersion
        ready: self.status.conditions.exists(c, c.type == 'Ready' && c.status == 'True')
        done: self.status.kafkaVersion == to && !has(self.spec.kafka.image)
        requires:
          - rule: "!has(self.spec.kafka.image)"
            message: with spec.kafka.image, the old brokers would run while the status names the new version; take it out
          - rule: has(self.spec.kafka.metadataVersion)
            message: >-
              Strimzi would raise the metadata version, and then there is no way back;
              set spec.kafka.metadataVersion to status.kafkaMetadataVersion, and raise it yourself afterwards
        # Other reasons, such as a time-out, can clear on a later reconcile.
        failed: >-
          self.status.conditions.exists(c, c.type == 'NotReady' && c.status == 'True' && has(c.reason)
          && c.reason in ['KafkaUpgradeException', 'UnsupportedKafkaVersionException', 'InvalidResourceException'])
