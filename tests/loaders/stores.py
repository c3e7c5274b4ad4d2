"""Other programs' stores, laid out as those programs lay them out."""

import hashlib
import json
import os

STUB = b"GGUF"  # all that a listing asks of a model


def put(folder, *names, data=STUB):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / names[0]


def shards(stem, count):
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def model_folder(folder):
    put(folder, "config.json", "tokenizer.json", "model.safetensors", data=b"{}")
    return folder


def ollama_pull(store, name, **layers):
    """`name` is HOST/OWNER/MODEL/TAG, or MODEL/TAG in the library. Gives the first layer's blob."""
    listed, blobs = [], []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        blobs.append(put(store, f"blobs/sha256-{digest}", data=data))
        kind = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": kind, "digest": f"sha256:{digest}", "size": len(data)})
    manifest = json.dumps({"schemaVersion": 2, "layers": listed}).encode()
    prefix = "registry.ollama.ai/library/" if name.count("/") == 1 else ""
    put(store, f"manifests/{prefix}{name}", data=manifest)
    return blobs[0] if blobs else None


def cache_snapshot(cache, repo_id, commit, files, branch="main"):
    """`commit` is one character, which stands for forty."""
    repository = cache / f"models--{repo_id.replace('/', '--')}"
    snapshot = repository / "snapshots" / (commit * 40)
    for name, data in files.items():
        blob = put(repository, f"blobs/{hashlib.sha256(data).hexdigest()}", data=data)
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to(os.path.relpath(blob, (snapshot / name).parent))
    if branch:
        put(repository, f"refs/{branch}", data=snapshot.name.encode())
    return snapshot


def state_of(folder):
    """What any change to a folder would alter."""
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in (folder, *folder.rglob("*"))}
