"""A throwaway certificate authority, and one certificate that servers and clients on loopback can both present."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Certificates:
    ca_file: str
    cert_file: str
    key_file: str


def make_certificates(folder: Path) -> Certificates:
    """Each call makes a new authority, so the certificates of two folders do not trust each other."""
    import trustme  # The GPU tests import this module, on hosts that may lack the library.

    folder.mkdir(parents=True, exist_ok=True)
    files = Certificates(str(folder / "ca.pem"), str(folder / "cert.pem"), str(folder / "key.pem"))
    authority = trustme.CA()
    issued = authority.issue_cert("localhost", "127.0.0.1")
    authority.cert_pem.write_to_path(files.ca_file)
    issued.cert_chain_pems[0].write_to_path(files.cert_file)
    issued.private_key_pem.write_to_path(files.key_file)
    return files
