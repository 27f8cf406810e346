{{/* The container that fetches the fleet file. With `interval` it keeps doing so. */}}
{{- define "fleetup.syncContainer" -}}
{{- $git := .root.Values.fleetRepository -}}
name: {{ .name }}
image: {{ include "fleetup.image" .root | quote }}
imagePullPolicy: {{ .root.Values.image.pullPolicy }}
command: [sh, /etc/fleetup/sync-fleet.sh]
workingDir: /var/lib/fleet
env:
  - {name: REPO, value: {{ quote $git.url }}}
  - {name: BRANCH, value: {{ quote $git.branch }}}
  {{- with .interval }}
  - {name: INTERVAL, value: {{ quote . }}}
  {{- end }}
  {{- if $git.token.secret }}
  - {name: TOKEN_FILE, value: /etc/fleetup/repository/token}
  {{- end }}
  {{- if $git.sshSecret }}
  - name: GIT_SSH_COMMAND
    value: ssh -o BatchMode=yes -i /etc/fleetup/repository/identity -o UserKnownHostsFile=/etc/fleetup/repository/known_hosts
  {{- end }}
  {{- with .root.Values.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
resources:
  {{- toYaml $git.resources | nindent 2 }}
securityContext:
  {{- toYaml .root.Values.securityContext | nindent 2 }}
volumeMounts:
  - {name: config, mountPath: /etc/fleetup, readOnly: true}
  - {name: fleet, mountPath: /var/lib/fleet}
  {{- with .root.Values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
