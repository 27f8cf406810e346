//! The kinds that configure admission.

pub const GROUP: &str = "admissionregistration.k8s.io";

/// Each kind that can refuse a request, with its plural.
pub const KINDS: [(&str, &str); 3] = [
    ("ValidatingWebhookConfiguration", "validatingwebhookconfigurations"),
    ("MutatingWebhookConfiguration", "mutatingwebhookconfigurations"),
    ("ValidatingAdmissionPolicy", "validatingadmissionpolicies"),
];
