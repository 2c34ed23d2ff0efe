"""Whether files in a bucket are still those that were prepared."""

import os

from trainer.data.changes import FileChange, SettingChange, excluding
from trainer.data.preparation.provenance import changed_files, describe_file, describe_in_background


def test_objects_are_judged_by_their_checksums_without_a_download(bucket):
    def upload(last_cell):
        bucket.put("grid.zarr/a/0", b"12")
        bucket.put("grid.zarr/b/0", last_cell)
        return [bucket.put("rows.csv", b"a,b\n1," + last_cell), f"{bucket.url}/grid.zarr"]

    recorded = {"train": list(map(describe_file, upload(b"2")))}
    assert changed_files(recorded, {"train": upload(b"2")}) == []
    paths = upload(b"3")
    changes = changed_files(recorded, {"train": paths})
    assert changes == [FileChange(path, path) for path in paths]
    assert list(map(str, changes)) == [f"{path} has changed" for path in paths]
    assert "read" not in {request.verb for request in bucket.requests}


def test_a_file_that_changes_during_preparation_does_not_pass_for_the_one_that_was_read(tmp_path):
    paths = [tmp_path / "kept.csv", tmp_path / "changed.csv"]
    for path in paths:
        path.write_text("a\n1")
        os.utime(path, (1, 1))
    wait = describe_in_background(list(map(str, paths)))
    paths[1].write_text("a\n2")
    kept, changed = wait()
    assert kept == describe_file(str(paths[0]))
    assert (changed.modified_ns, changed.digest) == (10**9, None)


def test_a_file_that_is_named_like_a_setting_is_not_taken_for_that_setting():
    file, other = FileChange("eval.slices.csv", "eval.slices.csv"), SettingChange("eval.s", 1, 2)
    changes = [file, SettingChange("eval.slices", None, ["a"]), other]
    assert excluding(changes, ["eval.slices"]) == [file, other]
