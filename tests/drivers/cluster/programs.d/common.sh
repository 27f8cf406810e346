# shellcheck shell=bash
# What the stand-in programs share. Their state is in the working folder, and in the nodes of KUBECONFIG.

fail() {
    echo "$1" >&2
    exit 1
}

version_of() { kubectl get node "$1" --output 'jsonpath={.status.nodeInfo.kubeletVersion}'; }

set_version() {
    kubectl patch node "$1" --subresource status --type merge --patch "{\"status\": {\"nodeInfo\": {\"kubeletVersion\": \"$2\"}}}" >/dev/null
}

# The value of a flag among the other arguments, given as `--flag value` or `--flag=value`.
flag() {
    local name=$1
    while shift && (($#)); do
        case $1 in
            "$name") echo "${2:-}" ;;
            "$name"=*) echo "${1#*=}" ;;
        esac
    done
}

# Records a step. It fails if the file `failing` names that step.
step() {
    echo "$1" >>steps
    [[ ! -e failing || $(<failing) != "$1" ]] || fail "$1 has failed"
}
