"""A follower: the process of a rank other than 0. It exits as soon as its parent or rank 0 goes."""

import contextlib
import gc
import logging
import os
import pickle
import subprocess
import sys
import threading

from halfbyte.loaders.sources.locate import ModelDirs
from halfbyte.modules.model.plan import BackendChoice
from halfbyte.modules.model.rank_info import RankInfo

MODULE = "halfbyte.modules.model.parallel.follower"


def start_follower(
    rank_info: RankInfo, model_dirs: ModelDirs, choice: BackendChoice
) -> "subprocess.Popen[bytes]":
    # -P and the session are as for the engine's worker. The parent's stdout may be carrying a result.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", MODULE], stdin=subprocess.PIPE, stdout=2, start_new_session=True
    )
    assert process.stdin is not None
    verbose = logging.getLogger("halfbyte").isEnabledFor(logging.DEBUG)
    pickle.dump((rank_info, model_dirs, choice, verbose), process.stdin)
    process.stdin.flush()
    return process


def end_follower(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):
        process.stdin.close()


def main() -> None:
    rank_info, model_dirs, choice, verbose = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    logging.basicConfig(format=f"%(asctime)s rank {rank_info.rank}: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("halfbyte").setLevel(logging.DEBUG if verbose else logging.WARNING)

    from halfbyte.kernels.errors import HalfbyteError
    from halfbyte.modules.model.parallel.follower_loop import follow  # torch takes seconds to import

    gc.freeze()  # or a full collection would walk all of torch in mid-step
    try:
        follow(rank_info, model_dirs, choice, on_loss=lambda _: os._exit(0))
    except Exception as error:
        logging.getLogger(MODULE).error("%s", error, exc_info=verbose or not isinstance(error, HalfbyteError))
    os._exit(1)


def _exit_with_parent() -> None:
    os.read(0, 1)  # nothing more is written, so this returns when the pipe closes
    os._exit(0)


if __name__ == "__main__":
    main()
