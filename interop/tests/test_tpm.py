"""`tpm` and `tpm_devid`, against swtpm."""

import hashlib
from contextlib import closing
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA1

from harness import pki
from harness.bonafide import Server
from harness.clients import Client
from harness.evidence import Machine, refusal_to_start, selector_values, server_with
from harness.sandbox import Sandbox, Word
from harness.spire import SpireAgent, SpireCli, needs_spire
from harness.tpm import ACTIVATE_CREDENTIAL, CERTIFY, CREATE_PRIMARY, READ_PUBLIC, SIGN, FaultyTpm, Tpm, flip

# Where a new primary key's attributes are in the TPM's answer.
RESTRICTED, NO_DA, FIXED_TPM = flip(25, 0x01), flip(26, 0x04), flip(27, 0x02)
# The EK profile's policy A: knowing the endorsement hierarchy's password.
ENDORSEMENT_POLICY = bytes.fromhex("837197674484b3f81a90cc8d46a5d724fd52d76e06520b64f2a1da1b331469aa")


@pytest.fixture
def tpm(sandbox: Sandbox) -> Tpm:
    return Tpm(sandbox)


def serve(tpm: Tpm, attestor: str, options: str = "") -> Server:
    return server_with(tpm.sandbox, f"[attestors.{attestor}]\nmanufacturer_roots = ['{tpm.manufacturer}']\n{options}")


def sha1(certificate: Path) -> str:
    return x509.load_pem_x509_certificate(certificate.read_bytes()).fingerprint(SHA1()).hex()


def by_key(server: Server, device: Path, *flags: Word) -> Machine:
    return Machine(server, "--node-attestor", "tpm", "--tpm-device", device, *flags)


def by_devid(server: Server, device: Path, files: tuple[Path, Path, Path], *flags: Word) -> Machine:
    parts = [f"--tpm-devid-{part}={path}" for part, path in zip(("cert", "pub", "priv"), files, strict=True)]
    return Machine(server, "--node-attestor", "tpm_devid", "--tpm-device", device, *parts, *flags)


def test_a_machine_joins_by_its_endorsement_key_and_again_without_its_disk(sandbox: Sandbox, tpm: Tpm) -> None:
    expected, published = tpm.key_hash(), sandbox.directory / "maker.cer"
    sandbox.run("openssl", "x509", "-in", tpm.manufacturer, "-outform", "DER", "-out", published)
    tpm.manufacturer = published
    server = serve(tpm, "tpm", f"key_hashes = ['{expected}']")
    node = by_key(server, tpm.socket).join()
    assert (node["id"], node["selectors"]) == (server.id(f"spire/agent/tpm/{expected}"), [f"tpm:pub_hash:{expected}"])

    # Now the key has to be derived, under the hierarchy's password.
    tpm.tool("evictcontrol", "-c", "0x81010001")
    tpm.tool("changeauth", "-c", "e", "s3cret")
    password = sandbox.write("password", "s3cret\n")
    config = sandbox.write("agent.toml", f"node.tpm_endorsement_password_file = '{password}'")
    assert by_key(server, tpm.socket, "--config", config).join()["number"] == node["number"]
    assert "BAD_AUTH" in by_key(server, tpm.socket).refusal()
    assert tpm.tool("getcap", "handles-transient") + tpm.tool("getcap", "handles-loaded-session") == ""


def store(tpm: Tpm, index: int, content: bytes) -> None:
    file = tpm.directory / "stored"
    file.write_bytes(content)
    tpm.tool("nvdefine", hex(index), "-C", "o", "-s", len(content), "-a", "ownerwrite|authread|no_da")
    tpm.tool("nvwrite", hex(index), "-C", "o", "-i", file)


def test_a_ca_that_only_the_tpm_holds_leads_to_its_manufacturer(sandbox: Sandbox, tpm: Tpm) -> None:
    (root, key), issuer = pki.issue(sandbox, "chips", "p256"), sandbox.directory / "issuer.der"
    signed: list[Word] = ["-CA", root, "-CAkey", key, "-outform", "DER", "-out", issuer]
    sandbox.run("openssl", "x509", "-in", tpm.manufacturer, *signed)
    tpm.manufacturer = root
    server = serve(tpm, "tpm")
    assert "not of an allowed manufacturer" in by_key(server, tpm.socket).refusal()
    store(tpm, 0x1C00100, issuer.read_bytes()[:200])
    store(tpm, 0x1C00101, issuer.read_bytes()[200:] + bytes(8))
    assert by_key(server, tpm.socket).join()["selectors"] == [f"tpm:pub_hash:{tpm.key_hash()}"]


def test_the_endorsement_key_is_derived_from_the_manufacturers_nonce(tpm: Tpm) -> None:
    server, expected = serve(tpm, "tpm"), tpm.key_hash()
    tpm.tool("evictcontrol", "-c", "0x81010001")
    # swtpm has certified the key whose nonce is all zeros.
    store(tpm, 0x1C00003, b"another nonce")
    assert "certificate is for another key" in by_key(server, tpm.socket).refusal()
    tpm.tool("nvundefine", "0x1c00003", "-C", "o")
    store(tpm, 0x1C00003, bytes(13))
    assert by_key(server, tpm.socket).join()["selectors"] == [f"tpm:pub_hash:{expected}"]


@pytest.mark.parametrize(
    ("cipher", "use", "nonce"), [("aes128cfb", "", b"of the chip"), ("aes256cfb", "|userwithauth", b"")]
)
def test_the_endorsement_key_is_derived_from_the_manufacturers_template(
    sandbox: Sandbox, tpm: Tpm, cipher: str, use: str, nonce: bytes
) -> None:
    attributes = f"fixedtpm|fixedparent|sensitivedataorigin|adminwithpolicy|noda|restricted|decrypt{use}"
    (sandbox.directory / "policy").write_bytes(ENDORSEMENT_POLICY)
    shape = ["-G", f"rsa2048:null:{cipher}", "-a", attributes, *([] if use else ["-L", "policy"])]
    tpm.tool("createprimary", "-C", "e", *shape, "--template-data", "template", "-c", "ek.ctx")
    store(tpm, 0x1C00004, (sandbox.directory / "template").read_bytes())
    if nonce:
        store(tpm, 0x1C00003, nonce)
        # `tpm2_createek --template` gets the nonce wrong. This tool takes it after its size, low byte first.
        (sandbox.directory / "unique").write_bytes((256).to_bytes(2, "little") + nonce.ljust(256, b"\0"))
        tpm.tool("createprimary", "-C", "e", *shape, "--unique-data", "unique", "-c", "ek.ctx")
    tpm.tool("readpublic", "-c", "ek.ctx", "-f", "der", "-o", "certified.der")
    signed: list[Word] = ["-CA", tpm.manufacturer, "-CAkey", tpm.directory / "maker.key", "-outform", "DER"]
    signed += ["-extfile", sandbox.write("ek.conf", "keyUsage = keyEncipherment"), "-out", "ek.cer"]
    sandbox.run("openssl", "x509", "-new", "-subj", "/CN=ek", "-force_pubkey", "certified.der", *signed)
    tpm.tool("nvundefine", "0x1c00002", "-C", "p")
    store(tpm, 0x1C00002, (sandbox.directory / "ek.cer").read_bytes())

    # The TPM still keeps the standard key, which is no longer the certified one.
    server, expected = serve(tpm, "tpm"), hashlib.sha256((sandbox.directory / "certified.der").read_bytes()).hexdigest()
    assert expected != tpm.key_hash()
    assert by_key(server, tpm.socket).join()["selectors"] == [f"tpm:pub_hash:{expected}"]
    tpm.tool("nvundefine", "0x1c00004", "-C", "o")
    store(tpm, 0x1C00004, b"no template")
    assert "endorsement template is malformed" in by_key(server, tpm.socket).refusal()


def test_only_an_allowed_tpm_that_holds_both_keys_joins(sandbox: Sandbox, tpm: Tpm) -> None:
    server = serve(tpm, "tpm")
    with closing(FaultyTpm(tpm)) as faulty:
        machine = by_key(server, faulty.socket)
        for code, edit, reason in [
            (READ_PUBLIC, flip(200, 1), "endorsement certificate is for another key"),
            (CREATE_PRIMARY, RESTRICTED, "not a restricted signing key"),
            (CREATE_PRIMARY, FIXED_TPM, "not a restricted signing key"),
            # The server hears of a key that differs from the TPM's in one bit.
            (CREATE_PRIMARY, NO_DA, "TPM_RC_INTEGRITY"),
            (ACTIVATE_CREDENTIAL, flip(20, 1), "credential activation failed"),
        ]:
            faulty.answers = {code: edit}
            assert reason in machine.refusal()
    server.process.stop()

    server = serve(tpm, "tpm", f"key_hashes = ['{'0' * 64}']")
    assert f"{tpm.key_hash()} is not in the allow-list" in by_key(server, tpm.socket).refusal()
    server.process.stop()
    tpm.manufacturer, _ = pki.issue(sandbox, "another-maker", "p256")
    server = serve(tpm, "tpm")
    assert "not of an allowed manufacturer" in by_key(server, tpm.socket).refusal()
    assert "neither a device nor a socket" in by_key(server, tpm.manufacturer).refusal()
    assert "at least one file" in refusal_to_start(sandbox, "[attestors.tpm]\nmanufacturer_roots = []")


def test_a_devid_joins_only_with_its_own_certified_key(sandbox: Sandbox, tpm: Tpm) -> None:
    root = pki.issue(sandbox, "devices", "p256")
    server = serve(tpm, "tpm_devid", f"devid_roots = ['{root[0]}']")
    files, password = tpm.devid("rack-1", "rsa", root, "-p", "s3cret"), sandbox.write("password", "s3cret")
    config = sandbox.write("agent.toml", f"node.tpm_devid_password_file = '{password}'")
    node = by_devid(server, tpm.socket, files, "--config", config).join()
    assert node["id"] == server.id(f"spire/agent/tpm_devid/{sha1(files[0])}")
    assert selector_values(node) == {"subject:cn:rack-1", "issuer:cn:devices", f"ca:fingerprint:{sha1(root[0])}"}
    server.admin("node", "evict", node["id"])

    other = tpm.devid("rack-2", "ecc", root)
    for wrong, reason in [
        ((files[0], *other[1:]), "certificate is for another key"),
        (tpm.devid("movable", "ecc", root, "-a", "sensitivedataorigin|userwithauth|sign"), "outside its TPM"),
        (tpm.devid("foreign", "ecc", pki.issue(sandbox, "strangers", "p256")), "UnknownIssuer"),
    ]:
        assert reason in by_devid(server, tpm.socket, wrong).refusal()

    def certify_the_attestation_key(command: bytearray) -> None:
        command[10:14] = command[14:18]

    with closing(FaultyTpm(tpm)) as faulty:
        machine = by_devid(server, faulty.socket, other)
        faulty.commands[CERTIFY] = certify_the_attestation_key
        assert "not of the DevID key" in machine.refusal()
        faulty.commands.clear()
        for code, reason in [(CERTIFY, "not signed by the attestation key"), (SIGN, "signature is wrong")]:
            faulty.answers = {code: flip(30, 1)}
            assert reason in machine.refusal()
        faulty.answers = {}
        assert "subject:cn:rack-2" in selector_values(machine.join())


@needs_spire
@pytest.mark.parametrize("kind", ["rsa", "ecc"])
def test_a_stock_agent_joins_by_devid_and_ours_takes_the_same_files(sandbox: Sandbox, tpm: Tpm, kind: str) -> None:
    root = pki.issue(sandbox, "devices", "p256")
    server = serve(tpm, "tpm_devid", f"devid_roots = ['{root[0]}']")
    files = tpm.devid("rack-1", kind, root)
    for part in files[1:]:
        # SPIRE takes them without their sizes.
        part.write_bytes(part.read_bytes()[2:])
    settings: dict[str, Word] = dict(zip(("devid_cert_path", "devid_pub_path", "devid_priv_path"), files, strict=True))
    settings["tpm_device_path"] = tpm.socket
    agent = SpireAgent(SpireCli(sandbox, server.socket), server.address, attestor=("tpm_devid", settings))
    node = server.id(f"spire/agent/tpm_devid/{sha1(files[0])}")
    Client.of("go", sandbox, agent.socket).wait_for(server.create_entry("web", node, ["unix:uid:0"])["id"])
    agent.process.stop()
    assert by_devid(server, tpm.socket, files).join()["id"] == node
