"""A real etcd and kube-apiserver, on loopback."""

import json
import shutil
import ssl
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx2

from deviceplugin.sim.rig import until
from tests.support import free_address, path_of

_TOKEN = "admin"


class ControlPlane:
    def __init__(self, *flags):
        assert shutil.which("kube-apiserver"), (
            "run the tests through scripts/test, which fetches it"
        )
        self._temporary = tempfile.TemporaryDirectory(prefix="vfio-api-")
        self.directory = home = Path(self._temporary.name)
        self.certificate, key = home / "cert.pem", home / "key.pem"
        self.address, etcd, peer = free_address(), free_address(), free_address()
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
        subprocess.run(
            [
                "openssl",
                *request.split(),
                "-addext",
                "subjectAltName=IP:127.0.0.1",
                "-keyout",
                key,
                "-out",
                self.certificate,
            ],
            check=True,
            capture_output=True,
        )
        (home / "tokens.csv").write_text(f"{_TOKEN},admin,admin,system:masters\nnobody,nobody,0\n")
        self._etcd = self._spawn(
            f"etcd --data-dir={home}/etcd --unsafe-no-fsync --listen-peer-urls=http://{peer} "
            f"--listen-client-urls=http://{etcd} --advertise-client-urls=http://{etcd}"
        )
        self._command = (
            f"kube-apiserver --etcd-servers=http://{etcd} --bind-address=127.0.0.1 "
            f"--secure-port={self.address.split(':')[1]} --advertise-address=127.0.0.1 "
            "--endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24 "
            f"--tls-cert-file={self.certificate} --tls-private-key-file={key} "
            f"--client-ca-file={self.certificate} "
            f"--token-auth-file={home}/tokens.csv --authorization-mode=RBAC --allow-privileged "
            f"--service-account-key-file={self.certificate} --service-account-issuer=test "
            f"--service-account-signing-key-file={key} --disable-admission-plugins=ServiceAccount "
            + " ".join(flags)
        )
        self.kubeconfig = self.kubeconfig_for(_TOKEN)
        self.http = httpx2.Client(
            base_url=f"https://{self.address}",
            headers={"Authorization": f"Bearer {_TOKEN}"},
            verify=ssl.create_default_context(cafile=self.certificate),
            trust_env=False,
            timeout=120,
        )
        self.start()

    def _spawn(self, command):
        with open(self.directory / "log", "ab") as log:
            return subprocess.Popen(command.split(), stdout=log, stderr=log)

    def start(self):
        def is_ready():
            assert self.server.poll() is None, (self.directory / "log").read_text()[-3000:]
            with suppress(httpx2.TransportError):
                paths = "/readyz", "/api/v1/namespaces/default", "/api/v1/namespaces/kube-system"
                return all(self.http.get(path).is_success for path in paths)

        self.server = self._spawn(self._command)
        until(is_ready, 300, 0.25)

    def stop(self):
        self.server.kill()
        self.server.wait()

    def close(self):
        self.http.close()
        self.stop()
        self._etcd.kill()
        self._etcd.wait()
        self._temporary.cleanup()

    def kubeconfig_for(self, token, server=None):
        cluster = {
            "server": server or f"https://{self.address}",
            "certificate-authority": str(self.certificate),
        }
        described = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        with tempfile.NamedTemporaryFile("w", dir=self.directory, delete=False) as file:
            json.dump(described, file)
        return file.name

    def certificate_for(self, user):
        """And its key."""
        request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={user}"
        files = "-CA cert.pem -CAkey key.pem -out user.pem -keyout user.key"
        command = f"openssl {request} {files}".split()
        subprocess.run(command, cwd=self.directory, check=True, capture_output=True)
        return [(self.directory / name).read_text() for name in ("user.pem", "user.key")]

    def scheduler(self):
        return self._spawn(
            f"kube-scheduler --kubeconfig={self.kubeconfig} --leader-elect=false --secure-port=0"
        )

    def api(self, method, path, body=None, kind="application/json", also=()):
        content = None if body is None else json.dumps(body)
        response = self.http.request(method, path, content=content, headers={"Content-Type": kind})
        assert response.is_success or response.status_code in also, f"{path}: {response.text}"
        return response.json()

    def apply(self, manifest, subresource=""):
        path = f"{path_of(manifest)}{subresource}?fieldManager=tests&force=true"
        return self.api("PATCH", path, manifest, "application/apply-patch+yaml")

    def merge(self, path, patch):
        return self.api("PATCH", path, patch, "application/merge-patch+json")

    def define(self, definition):
        """Apply a CustomResourceDefinition, and wait until it is served."""
        spec = self.apply(definition)["spec"]
        path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"
        until(lambda: self.http.get(path).is_success, 60, 0.1)

    def kubectl(self, *arguments, typed=""):
        command = [
            "kubectl",
            f"--kubeconfig={self.kubeconfig}",
            f"--cache-dir={tempfile.mkdtemp(dir=self.directory)}",
        ]
        result = subprocess.run([*command, *arguments], input=typed, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout
