"""patchas.py TOKEN-FILE PATH: send an empty patch with that token, and print the answer."""

import ssl
import sys
from pathlib import Path

import httpx2

headers = {
    "Authorization": f"Bearer {Path(sys.argv[1]).read_text()}",
    "Content-Type": "application/merge-patch+json",
}
trusted = ssl.create_default_context(cafile="/etc/kubernetes/cert.pem")
url = f"https://127.0.0.1:6443{sys.argv[2]}"
print(httpx2.patch(url, content="{}", headers=headers, verify=trusted, timeout=60).text)
