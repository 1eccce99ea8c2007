"""`fundus serve`."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from fundus.app.answer_repository import AnswerRepository
from fundus.app.api import ServerState, create_app
from fundus.app.database import Database
from fundus.app.grading import GradingService
from fundus.app.ignored_files import select_photographs
from fundus.app.image_repository import ImageRepository
from fundus.app.protocol import GradingProtocol
from fundus.app.review import ReviewService
from fundus.cohort.task import ABNORMAL
from fundus.config.base import ServeConfig
from fundus.core.console import print_message
from fundus.core.errors import UserError
from fundus.core.walk import GRADINGS_FILE
from fundus.inference.scope import UNKNOWN_SCOPE_WARNING
from fundus.inference.screener import Screener
from fundus.runs.locking import acquire_lock
from fundus.workflows.predict import find_images

_HOST = "127.0.0.1"
_DEFAULT_DIAGNOSES = ["amd", "dr", "erm", "glaucoma", "rvo"]


def serve(config: ServeConfig) -> None:
    """Run the server until it is interrupted."""
    try:
        listener = socket.create_server((_HOST, config.port))
    except OSError as error:
        raise UserError(f"Cannot listen on port {config.port}: {error.strerror}. Give another port=.") from None
    with listener, open_server_state(config) as state:
        print_message(
            f"Answers are kept in {config.out / GRADINGS_FILE}. Give each person their own address; Ctrl+C stops."
        )
        for name, token in state.tokens.items():
            role = "grading" if name in state.grading.protocol.graders else "review"
            print_message(f"  {name} ({role}): http://{_HOST}:{listener.getsockname()[1]}/?token={token}")
        # An access log would hold the tokens.
        settings = uvicorn.Config(create_app(state), access_log=False, log_level="warning", ws="none")
        uvicorn.Server(settings).run([listener])


@contextmanager
def open_server_state(config: ServeConfig) -> Iterator[ServerState]:
    """Lock the output directory, open the database and start screening in a background thread."""
    screener = Screener(config.bundle, config.device) if config.bundle else None
    if config.images and config.images.resolve().is_relative_to(config.out.resolve()):
        raise UserError(f"images={config.images} is inside out={config.out}. Give another out=.")
    root, names = find_images(config.images) if config.images else (config.out / "uploads", [])
    config.out.mkdir(0o700, parents=True, exist_ok=True)
    with acquire_lock(config.out):
        database = Database(config.out / GRADINGS_FILE)
        protocol = _resolve_protocol(config, database, screener)
        photographs = select_photographs(names, config.out)
        images = ImageRepository(database, root, photographs, config.out / "uploads")
        grading, reviews = (
            GradingService(images, AnswerRepository(database, "grading"), protocol),
            AnswerRepository(database, "review"),
        )
        if missing_count := len(
            (grading.answers.records.keys() | reviews.records.keys()) - images.available_images.keys()
        ):
            print_message(
                f"{missing_count:,} photographs with answers are missing or changed. changes.csv keeps their answers."
            )
        review = ReviewService(database, images, reviews, screener, protocol) if screener else None
        roles = dict.fromkeys(protocol.reviewers, "reviewer") | dict.fromkeys(protocol.graders, "grader")
        with _run_background_screening(review):
            yield ServerState(grading, reviews, review, database.sync_tokens(roles))


def _resolve_protocol(config: ServeConfig, database: Database, screener: Screener | None) -> GradingProtocol:
    diseases = screener.bundle.task.diseases if screener else ()
    diagnoses = [name for name in diseases if name != ABNORMAL] or _DEFAULT_DIAGNOSES
    overrides = config.model_dump(include=set(GradingProtocol.model_fields), exclude_none=True)
    stored, defaults = database.read_settings(), config.usual
    protocol = GradingProtocol.parse(
        defaults | {"diagnoses": list(dict.fromkeys([*diagnoses, "other"]))} | stored | overrides
    )
    if database.fetch_rows("SELECT 1 FROM answers WHERE kind = 'grading' LIMIT 1"):
        is_compatible = {
            "diagnoses": set(protocol.diagnoses) == set(stored["diagnoses"]),  # a label rules the others out
            "rule": protocol.rule == stored["rule"],
            "signs": set(protocol.signs) >= set(stored["signs"]),
        }
        if key := next((key for key in is_compatible if not is_compatible[key]), None):
            raise UserError(
                f"{config.out} has gradings for the {key} {stored[key]}. Drop {key}=, or give another out=."
            )
    database.save_settings(protocol.model_dump(mode="json"))
    return protocol


@contextmanager
def _run_background_screening(review: ReviewService | None) -> Iterator[None]:
    if not review:
        yield
        return
    if not review.screener.bundle.scope:
        print_message(UNKNOWN_SCOPE_WARNING)
    review.screener.predict(b"")  # loads and validates the model before any URL is printed
    worker = threading.Thread(target=review.screen_all)
    worker.start()
    try:
        yield
    finally:
        review.stop_event.set()
        worker.join()
