"""Plants faults in a copy of the product, one at a time, and requires the C tests to notice."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]

# The fault, its file, the right text, the wrong text, and the tests that must catch it.
MUTANTS = [
    (
        "a buffer that leaves the GPU before the disk has accepted its data",
        "offload/copy/staging.c",
        "queued && !awaits_disk",
        "queued || (awaits_disk && false)",
        "test_faults_disk.c",
    ),
    (
        "a copy that is moved while a transfer still uses it",
        "offload/copy/compaction.c",
        "pw_await_direct_copies(slab_of(piece)->channels)",
        "PAGEWEAVE_OK",
        "test_spare_copies.c",
    ),
    (
        "parts that outlast a write to their buffer",
        "offload/residency/buffer.c",
        "pw_parts_drop_all(buffer);\n    pw_host_copy_free(buffer->copy);\n    buffer->copy =",
        "pw_host_copy_free(buffer->copy);\n    buffer->copy =",
        "test_parts.c",
    ),
    (
        "a second stream that does not wait for a part to be filled",
        "offload/residency/parts.c",
        "PW_TRY(pw_stream_follow(stream, part->queued.settled->handle));",
        "",
        "test_parts.c",
    ),
    (
        "a part that outlasts a write to its rows",
        "offload/residency/rows.c",
        "pw_parts_drop(buffer, row_of(rows, i), window->part);",
        "(void)i;",
        "test_parts.c",
    ),
    (
        "a paged buffer that stays clean when it is written",
        "offload/residency/buffer.c",
        "flags & PAGEWEAVE_WRITES",
        "false",
        "test_paging.c",
    ),
    (
        "a second stream that does not wait for a paged buffer's fetch",
        "offload/residency/buffer.c",
        "joins || missed || !was_last_user",
        "joins || missed",
        "test_paging.c",
    ),
    (
        "a buffer that is paged again while a graph's replay still uses it",
        "offload/residency/escape.c",
        "PW_TRY(pw_device_await_users(pw_device_peek(buffer->manager->context->ordinal)));",
        "",
        "test_escapes.c",
    ),
    (
        "a home that is unmapped while a kernel still uses it",
        "allocator/blocks.c",
        "pw_streams_synchronize(device);",
        "device->settled = device->clock;",
        "test_escapes.c",
    ),
    (
        "an eviction that overtakes work from before the first shortage",
        "offload/residency/manager.c",
        "PW_TRY(pw_context_synchronize(manager->context));",
        "",
        "test_paging.c",
    ),
    (
        "a write-back that does not wait for its producer",
        "offload/copy/host_copy.c",
        "PW_TRY(PW_CALL(stream_wait, channel->direct, own->ready->handle, 0));",
        "",
        "test_offload.c",
    ),
    (
        "a staged copy that does not wait for its producer",
        "offload/copy/staging.c",
        "PW_TRY(PW_CALL(stream_wait, task->lane->stream, ready, 0));",
        "(void)ready;",
        "test_offload.c",
    ),
    (
        "a wait for an event that a worker has not recorded yet",
        "offload/copy/host_copy.c",
        "pw_job_wait(&copy->pending->job)",
        "PAGEWEAVE_OK",
        "test_offload.c",
    ),
    (
        "a ring slot reused too soon",
        "offload/copy/staging.c",
        "        PW_TRY(drain(self));\n        if (ends_in_slot",
        "        if (ends_in_slot",
        "test_offload.c",
    ),
    (
        "a worker's wait that spoils a capture",
        "offload/copy/staging.c",
        "pw_capture_relax();",
        "",
        "test_residency.c",
    ),
    (
        "a pinned piece written while it is still being read",
        "offload/copy/host_copy.c",
        "if (reading->direct &&",
        "if (!reading &&",
        "test_schedules.c",
    ),
    (
        "an eviction that follows only the last stream",
        "offload/residency/actions.c",
        "PW_TRY(pw_users_follow(&buffer->users, context, capturing));",
        "",
        "test_residency.c",
    ),
    (
        "an eviction under a stream that said nothing",
        "offload/residency/actions.c",
        "return buffer->entry.announced ?",
        "return buffer ?",
        "test_residency.c",
    ),
    (
        "a second user that does not wait for the restore",
        "offload/residency/buffer.c",
        "PW_TRY(pw_stream_follow(stream, buffer->settled->handle));",
        "",
        "test_residency.c",
    ),
    (
        "an escaped buffer that stays clean",
        "offload/residency/access.c",
        "flags | PAGEWEAVE_WRITES",
        "flags",
        "test_escapes.c",
    ),
    (
        "an eviction under an unknown stream",
        "offload/residency/streams.c",
        "unknown && !*capturing ?",
        "!unknown && *capturing ?",
        "test_residency.c",
    ),
    (
        "a host copy that outlives a write in backward",
        "offload/residency/saves.c",
        "flags | PAGEWEAVE_WRITES",
        "flags",
        "test_residency.c",
    ),
    (
        "a close under a running transfer",
        "offload/copy/host_copy.c",
        "follow(copy->pending, true, stream) != PAGEWEAVE_OK",
        "stream && !stream",
        "test_offload.c",
    ),
    (
        "a stream that borrows memory without waiting",
        "allocator/streams.c",
        "pw_driver.stream_wait(borrower->handle, fence->event->handle, 0) == CUDA_SUCCESS",
        "true",
        "test_streams.c",
    ),
    (
        "an early unmap in a trim",
        "allocator/streams.c",
        "pw_context_synchronize(device->context);",
        "PAGEWEAVE_OK;",
        "test_schedules.c",
    ),
    (
        "an early unmap in a refit",
        "allocator/plan.c",
        "cost < least && pw_mapping_is_quiet(device, mapping)",
        "cost < least",
        "test_mappings.c",
    ),
    (
        "a page in two live mappings",
        "allocator/mappings.h",
        "page < device->page_count && device->pages[page].marked;",
        "page < device->page_count;",
        "test_mappings.c",
    ),
    (
        "a page twice in one mapping",
        "allocator/stitch.c",
        "PW_TRY(unmap_repeats(device, work));",
        "(void)unmap_repeats;",
        "test_mappings.c",
    ),
    (
        "a skipped rollback of growth",
        "allocator/gaps.c",
        "pw_pages_drop(device, share);",
        "(void)share;",
        "test_faults.c",
    ),
    (
        "a pinned block reused under its copy",
        "offload/host/pool.c",
        "    if (block->uses.first)\n        pw_pending_add",
        "    if (!block)\n        pw_pending_add",
        "test_host_pool.c",
    ),
    (
        "an overflowed block reused under its stream",
        "offload/host/overflow.c",
        "PW_TRY(pw_host_record_stream(pointer, info.device, info.stream, transient));",
        "",
        "test_pressure.c",
    ),
]


def passes(folder, tests):
    subprocess.run(["ninja", "-C", folder / "build", "c_tests"], check=True, capture_output=True)
    variables = dict(os.environ, CK_RUN_CASE=tests, CK_VERBOSITY="silent", CK_TAP_LOG_FILE_NAME="-")
    # A runner that is stopped cannot remove its own scratch folder.
    variables["TMPDIR"] = str(folder)
    with subprocess.Popen(
        [folder / "build" / "c_tests"],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        # Check passes a SIGTERM on to its whole process group.
        start_new_session=True,
    ) as run:
        # One failure is enough, and a sweep takes minutes.
        if any(line.startswith(b"not ok") for line in run.stdout):
            run.terminate()
    return not run.returncode


def main():
    missed = []
    # The tests of the disk cannot use /tmp where that is in RAM.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        folder = Path(scratch)
        for name in ("allocator", "offload", "include", "bindings", "bench", "tests"):
            shutil.copytree(CHECKOUT / name, folder / name)
        shutil.copy(CHECKOUT / "CMakeLists.txt", folder)
        configure = [
            "cmake",
            "-S",
            folder,
            "-B",
            folder / "build",
            "-GNinja",
            "-DPAGEWEAVE_TESTS=ON",
        ]
        configure += ["-DCMAKE_BUILD_TYPE=Debug", f"-DPython_EXECUTABLE={sys.executable}"]
        subprocess.run(configure, check=True, capture_output=True)
        assert passes(folder, "test_mappings.c"), "the tests fail with no fault planted"
        for fault, name, right, wrong, tests in MUTANTS:
            original = (folder / name).read_text()
            assert original.count(right) == 1, f"{name} has changed: plant {fault} anew"
            (folder / name).write_text(original.replace(right, wrong))
            missed += [fault] if passes(folder, tests) else []
            print(f"{'MISSED' if fault in missed else 'caught'}: {fault}", flush=True)
            (folder / name).write_text(original)
    return len(missed)


if __name__ == "__main__":
    sys.exit(main())
