"""The table of patches, against the real bitsandbytes and Unsloth."""

import json

from harness import python


def test_every_probe_passes_and_doctor_leaves_no_file(tmp_path):
    done = python("-m", "pageweave", "doctor", "--json", card="card:t4", cwd=tmp_path)
    rows = json.loads(done.stdout)["patches"]
    assert [row for row in rows if row["status"] not in ("ok", "not needed")] == []
    patched = {row["target"].partition(".")[0] for row in rows if row["status"] == "ok"}
    assert patched >= {"bitsandbytes", "unsloth", "unsloth_zoo"}
    assert not list(tmp_path.iterdir())
