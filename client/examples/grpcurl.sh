#!/bin/sh
# Creates a session, streams a reply and clears the session. The server's reflection stands in for the protos.
set -eu
id="demo-$(date +%s)-$$"

call() {
  grpcurl -plaintext -emit-defaults -H "x-routing-key: $id" \
    -expand-headers ${WARMTURN_API_KEY:+-H 'authorization: Bearer ${WARMTURN_API_KEY}'} \
    -d "$2" "${WARMTURN_ADDRESS:-127.0.0.1:50051}" "warmturn.v1.SessionService/$1"
}

call CreateSession '{"session_id": "'"$id"'", "system_prompt": "Be brief.", "ttl": "3600s"}'
call Generate '{"session_id": "'"$id"'", "prompt": "What is the capital of France?", "settings": {"max_tokens": 40}}'
call ClearSession '{"session_id": "'"$id"'"}'
