#!/usr/bin/env bash
# Writes the certificates of the kubeconfig variants into the folder $1.
set -euo pipefail
cd "$1"

key() {
    case $2 in
        rsa) openssl genpkey -quiet -algorithm RSA -out "$1.key" ;;
        ed25519) openssl genpkey -algorithm ED25519 -out "$1.key" ;;
        *) openssl genpkey -algorithm EC -pkeyopt "ec_paramgen_curve:$2" -out "$1.key" ;;
    esac
}

# NAME KEY ISSUER DAYS SUBJECT EXTENSION...
certificate() {
    local name=$1 signer=(-CA "$3.crt" -CAkey "$3.key" -set_serial "$RANDOM")
    [[ $3 != "$name" ]] || signer=(-key "$name.key")
    key "$name" "$2"
    openssl req -new -key "$name.key" -subj "$5" -out "$name.csr"
    openssl x509 -req -in "$name.csr" "${signer[@]}" -days "$4" -extfile <(printf '%s\n' "${@:6}") -out "$name.crt"
}

is_ca=basicConstraints=critical,CA:TRUE
certificate ca P-256 ca 2 /CN=ca $is_ca
certificate other-ca P-256 other-ca 2 /CN=ca $is_ca
certificate expired-ca P-256 expired-ca -1 /CN=expired-ca $is_ca
certificate p521-ca P-521 p521-ca 2 /CN=p521-ca $is_ca
certificate no-ca P-256 no-ca 2 /CN=no-ca basicConstraints=CA:FALSE
certificate narrow-ca P-256 narrow-ca 2 /CN=narrow-ca $is_ca 'nameConstraints=critical,permitted;DNS:example.com'
certificate middle P-256 ca 2 /CN=middle $is_ca

# NAME KEY ISSUER DAYS EXTENSION...
server() { certificate "$1" "$2" "$3" "$4" "/CN=$1.test" "subjectAltName=DNS:$1.test" "${@:5}"; }
server plain P-256 ca 2
server rsa rsa ca 2
server ed25519 ed25519 ca 2
server p521 P-521 p521-ca 2
server own-ca rsa own-ca 2 $is_ca
server issued-ca P-256 ca 2 $is_ca
server chained P-256 middle 2
cat middle.crt >>chained.crt
server expired P-256 ca -1
server of-expired P-256 expired-ca 2
server of-no-ca P-256 no-ca 2
server outside P-256 narrow-ca 2
server for-clients P-256 ca 2 extendedKeyUsage=clientAuth
certificate misnamed P-256 ca 2 /CN=misnamed.test subjectAltName=DNS:another.test
certificate unnamed P-256 ca 2 /CN=unnamed.test basicConstraints=CA:FALSE

admin=/CN=holder/O=system:masters
for kind in P-256 P-384 P-521 rsa ed25519; do
    certificate "user-$kind" $kind ca 2 $admin extendedKeyUsage=clientAuth
done
certificate user-stranger P-256 other-ca 2 $admin extendedKeyUsage=clientAuth
openssl rsa -in user-rsa.key -traditional -out user-pkcs1.key
{ openssl ecparam -name prime256v1 && openssl ec -in user-P-256.key; } >user-sec1.key
openssl pkey -in user-P-256.key -aes256 -passout pass:secret -out user-encrypted.key
# Later releases of OpenSSL write version 1 only when asked.
openssl req -x509v1 -new -key user-rsa.key -subj $admin -CA ca.crt -CAkey ca.key -out user-v1.crt ||
    openssl x509 -req -in user-rsa.csr -CA ca.crt -CAkey ca.key -set_serial 1 -out user-v1.crt
[[ $(openssl x509 -in user-v1.crt -noout -text) == *'Version: 1'* ]]
