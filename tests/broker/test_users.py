"""Two real users on one machine. These tests need root."""

import os

from ..lab import PACKAGE, until
from ..users import ALICE, BOB


def job(lab, name, *flags, arguments="hold"):
    return (
        "run",
        "--label",
        name,
        *flags,
        "--",
        "sh",
        "-c",
        f"umask 0; exec {lab.job_script} {name} {arguments}",
    )


def test_users_with_private_umasks_see_each_others_leases_and_survive_each_others_kills(lab, by):
    lab.gpus.show(1)
    pattern = ("--lock-pattern", f"{lab.root}/{{gpu_id}}.lock")
    alice = by(ALICE, *job(lab, "alice", *pattern))
    lab.started()
    bob = by(BOB, *job(lab, "bob", *pattern))
    bob.says(f"1 held by {ALICE}")
    alice.kill()
    alice.wait()
    status = by(BOB, "status").succeeds()
    assert str(ALICE) in status and "alice" in status and len(lab.jobs()) == 1
    lab.release()
    bob.succeeds()
    assert lab.most_on_a_gpu() == 1
    until(lambda: not list(lab.ledger.iterdir()))


def test_a_dead_record_is_left_to_its_own_user(lab, by):
    by(ALICE, *job(lab, "a", arguments="")).succeeds()
    (lab.ledger / "dead.lease").touch(0o644)
    os.chown(lab.ledger / "dead.lease", ALICE, ALICE)
    by(BOB, *job(lab, "b", "--gpus", 2, "--timeout", 0, arguments="")).succeeds()
    assert (lab.ledger / "dead.lease").exists()
    by(ALICE, "status").succeeds()
    assert not list(lab.ledger.iterdir())


def test_another_users_sharer_is_not_mistaken_for_an_outside_process(lab, by):
    lab.gpus.show(1)
    by(ALICE, *job(lab, "alice", "--gpu-mem", "12GB", arguments="hold mib=11000"))
    lab.started()
    by(BOB, *job(lab, "bob", "--gpu-mem", "12GB", "--timeout", "0", arguments="")).succeeds()


def test_under_hidepid_another_users_job_is_not_taken_for_an_outside_process(lab, by, python):
    lab.gpus.show(1)
    by(ALICE, *job(lab, "alice", "--gpu-mem", "12GB"))
    lab.gpus.add_process(0, lab.started().pid, 11000, kind="X")  # which the stand-in lists unseen
    hidden = 'mount -t proc -o hidepid=2 proc /proc && exec setpriv --reuid $0 --regid $0 --clear-groups "$@"'
    bob = job(lab, "bob", "--gpu-mem", "12GB", "--timeout", "0", arguments="")
    lab.start("unshare", "-m", "sh", "-c", hidden, BOB, python[0], "-m", PACKAGE, *bob).succeeds()


def test_a_freed_gpu_goes_to_the_user_who_holds_fewest(lab, by):
    folder = lab.rules("alice", many=(20, "gpu=1", "hold"))
    folder.chmod(0o777)
    by(ALICE, "--executor", "gpuslots", "-j", 8, module="snakemake", cwd=folder, env={"HOME": str(folder)})
    lab.started(count=2)
    for uid, name in ((ALICE, "alices-other"), (BOB, "bob")):
        by(uid, *job(lab, name)).says("waits")
    until(lambda: len(list(lab.ledger.glob("*.ticket"))) == 3)
    lab.release(lab.jobs()[0].name)
    assert lab.started(count=3).name == "bob"


def test_an_unwritable_ledger_and_an_unreadable_record_never_mean_a_free_gpu(lab, by):
    lab.ledger.mkdir(0o755)
    by(ALICE, *job(lab, "a")).refuses("Permission denied", "chmod 1777")
    lab.ledger.chmod(0o1777)
    (lab.ledger / "private.lease").touch(0o600)
    by(ALICE, *job(lab, "a", "--timeout", "0")).refuses("private.lease")
    assert not lab.jobs()
