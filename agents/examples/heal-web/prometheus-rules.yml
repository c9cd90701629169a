# Each target of the job `web` has a label `host`, with its name in the fleet.
groups:
  - name: web
    rules:
      - alert: WebDown
        expr: up{job="web"} == 0
        for: 30s
