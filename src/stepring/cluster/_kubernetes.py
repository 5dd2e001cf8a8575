"""A manifest for `stepring serve`."""

from stepring.cluster._documents import Document, Quoted, as_yaml

NAME = "stepring-serve"
_USER = 65532
_PORTS = {"otlp-grpc": 4317, "otlp-http": 4318}


def serve_manifest(image: str) -> Document:
    labels = {"app.kubernetes.io/name": NAME}
    token = {"secretKeyRef": {"name": NAME, "key": "token"}}
    container = {
        "name": "serve",
        "image": Quoted(image),
        "command": ["stepring", "serve", "--dir=/data/runs", "--host=0.0.0.0"],
        "env": [{"name": "STEPRING_SERVE_TOKEN", "valueFrom": token}],
        "ports": [{"name": name, "containerPort": port} for name, port in _PORTS.items()],
        "readinessProbe": {"tcpSocket": {"port": "otlp-http"}},  # any request needs the token
        "resources": {"requests": {"cpu": "500m", "memory": "512Mi"}},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    pod = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # their variables would begin with STEPRING_, as options do
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "fsGroup": _USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
    }
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "100Gi"}}}
    server = {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",  # a directory has one server, and this never runs two at once
        "metadata": {"name": NAME, "labels": labels},
        "spec": {
            "serviceName": NAME,
            "replicas": 1,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
            "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
        },
    }
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": NAME, "labels": labels},
        "spec": {
            "selector": labels,
            "ports": [{"name": name, "port": port} for name, port in _PORTS.items()],
        },
    }
    comment = f"Needs a secret named {NAME}, whose key `token` is the server's bearer token."
    text = as_yaml(comment, service, server)
    return Document(f"kubernetes/{NAME}.yaml", "stepring serve, with its volume", text)
