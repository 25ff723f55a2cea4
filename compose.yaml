# An upload service on this machine's port 8000. See docs/deploy.md.
services:
  reelvec:
    build: .
    image: reelvec
    environment:
      REELVEC_API_KEY: "${REELVEC_API_KEY:?set it to a secret}"
    ports:
      - "127.0.0.1:8000:8000"
    volumes:
      - data:/data
    read_only: true
    tmpfs:
      - /tmp # uploads wait here to be decoded
    cap_drop:
      - ALL
    init: true
    restart: unless-stopped

volumes:
  data:
