approvers:
  - name: auto
    tools: refund
    decision: reject
  - name: auto
    tools: "*"
