apiVersion: v1
kind: Service
metadata:
  name: tokenport
spec:
  ipFamilyPolicy: PreferDualStack
  ports:
    - name: http
      port: 8000
      targetPort: http
