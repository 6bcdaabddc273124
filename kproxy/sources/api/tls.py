"""The certificates of a TLS connection."""

import ssl
from collections import defaultdict
from typing import NamedTuple

from kproxy.host.files import unnamed_file
from kproxy.sources.api.errors import ApiError


class Tls(NamedTuple):
    """Certificates and a key, in PEM. Without an `authority`, the system's are trusted."""

    authority: bytes = b""
    certificate: bytes = b""
    key: bytes = b""
    verify: bool = True

    def check(self) -> None:
        """Raise `ApiError` now for what would otherwise fail every connection."""
        self.load_into(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))

    def load_into(self, context: ssl.SSLContext) -> None:
        try:
            if self.verify and self.authority:
                context.load_verify_locations(cadata=self.authority.decode("ascii", "ignore"))
        except (ssl.SSLError, ValueError):
            raise ApiError(
                "the certificate authority is not a PEM certificate; correct the kubeconfig"
            ) from None
        if not self.certificate:
            return
        try:
            with unnamed_file("client-certificate") as file:  # `ssl` loads keys only from files
                file.write(self.certificate + b"\n" + self.key + b"\n")
                file.seek(0)
                # The empty password keeps OpenSSL from prompting for that of an encrypted key.
                context.load_cert_chain(f"/dev/fd/{file.fileno()}", password="")
        except ssl.SSLError:
            raise ApiError(
                "the client certificate and key are not a matching pair of unencrypted PEM; "
                "correct the kubeconfig's user"
            ) from None

    def bundles(self) -> list[bytes]:
        """The CA bundles to try, in order, when verifying a server.

        Go tries every CA that has the issuer's name. OpenSSL tries only the first, unless key
        identifiers tell them apart. So each CA that shares its name with another also gets a bundle
        of its own.
        """
        if not (self.verify and self.authority):
            return [b""]
        context, by_name = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), defaultdict(list)
        Tls(self.authority).load_into(context)
        for fields, der in zip(context.get_ca_certs(), context.get_ca_certs(True), strict=True):
            by_name[fields["subject"]].append(ssl.DER_cert_to_PEM_cert(der).encode())
        return [self.authority, *(pem for pems in by_name.values() if pems[1:] for pem in pems)]
