"""HTTP routes. Reviewers can read model outputs and all answers; graders can read neither."""

import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import jinja2
from fastapi import APIRouter, Depends, FastAPI, Query, Request, UploadFile
from fastapi.responses import HTMLResponse, JSONResponse, Response
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles

from fundus import __version__
from fundus.app import exports, rendering
from fundus.app.answer_repository import AnswerRepository
from fundus.app.errors import RequestError
from fundus.app.grading import GradingService
from fundus.app.middleware import MAX_UPLOAD_BYTES, RequestValidationMiddleware
from fundus.app.protocol import DISC_FOVEA_DISTANCE_MM, SECTORS, Answer
from fundus.app.review import ReviewService
from fundus.core.errors import UserError
from fundus.core.spec import Spec
from fundus.core.tables import format_csv
from fundus.imaging.formats.decode import Photograph
from fundus.imaging.formats.files import UnreadableImageError
from fundus.inference.screener import Screening
from fundus.stats.status import UNREADABLE

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fundus.app"), autoescape=True, undefined=jinja2.StrictUndefined
)


class SaveRequest(Spec):
    answer: Answer
    replaces: int | None  # the id of the answer that the client last loaded


@dataclass(frozen=True)
class ServerState:
    grading: GradingService
    review_answers: AnswerRepository
    model: ReviewService | None
    tokens: dict[str, str]  # by person

    @property
    def review(self) -> ReviewService:
        if not self.model:
            raise RequestError(404, "No model is loaded. Start fundus serve with bundle=.")
        return self.model


def _get_state(request: Request) -> ServerState:
    return request.app.state.server_state


def _get_person(request: Request) -> str:
    return request.state.person


State = Annotated[ServerState, Depends(_get_state)]
Person = Annotated[str, Depends(_get_person)]


def _require_role(role: Literal["reviewers", "graders"]) -> Any:
    def check_role(state: State, person: Person) -> None:
        if person not in getattr(state.grading.protocol, role):
            raise RequestError(403, f"This route is restricted to {role}.")

    return Depends(check_role)


common_router = APIRouter(include_in_schema=False)
reviewer_router = APIRouter(include_in_schema=False, dependencies=[_require_role("reviewers")])
grader_router = APIRouter(include_in_schema=False, dependencies=[_require_role("graders")])
api_router = APIRouter(dependencies=[_require_role("reviewers"), Depends(HTTPBearer(auto_error=False))])


@common_router.get("/")
def get_page(state: State, person: Person) -> HTMLResponse:
    protocol = state.grading.protocol
    is_grader = person in protocol.graders
    settings = {
        "model": bool(state.model) and not is_grader,
        "diagnoses": state.model.diagnoses if state.model and not is_grader else protocol.diagnoses,
        "signs": protocol.signs,
        "sectors": [sector.model_dump() for sector in SECTORS],
        "discToFovea": DISC_FOVEA_DISTANCE_MM,
        "maxUploadBytes": MAX_UPLOAD_BYTES,
    }
    template = _TEMPLATES.get_template("grading.html" if is_grader else "review.html")
    return HTMLResponse(template.render(person=person, token=state.tokens[person], settings=settings))


@common_router.get("/photographs/{id}/picture")
def get_picture(state: State, id: int, whole: bool = False) -> Response:
    image_size = rendering.MAX_IMAGE_SIZE if whole else rendering.DEFAULT_IMAGE_SIZE
    return Response(rendering.render_photograph(_load_photograph(state, id), image_size), media_type="image/jpeg")


@api_router.post("/predict", responses={413: {"description": "Too large"}, 422: {"description": "No readable image"}})
def predict(state: State, file: UploadFile) -> Screening:
    """Screen one photograph as `fundus predict` does. Nothing is kept. This is research software."""
    screening = state.review.screener.predict(file.file.read())
    if screening.status == UNREADABLE:
        raise UnreadableImageError(screening.reason)
    return screening


@reviewer_router.post("/photographs")
def upload_photograph(state: State, file: UploadFile) -> dict[str, int]:
    image = state.grading.images.store_upload(file.filename or "", file.file.read())
    if state.model:
        state.model.screen_images([image])
    return {"id": image.id}


@reviewer_router.get("/photographs/{id}/heatmap")
def get_heatmap(state: State, id: int, name: str) -> Response:
    predictor = state.review.screener.predictor
    if name not in predictor.bundle.task.classes:
        raise RequestError(404, f"The model has no class {name!r}.")
    return Response(rendering.render_heatmap(_load_photograph(state, id), predictor, name), media_type="image/jpeg")


@reviewer_router.get("/worklist")
def get_worklist(state: State, reviewed: bool = False, start: Annotated[int, Query(ge=0)] = 0) -> Any:
    return state.review.build_worklist(reviewed, start, 100)


@reviewer_router.get("/reviews/{id}")
def get_review(state: State, id: int) -> Any:
    return state.review.serialize_case(state.grading.images[id])


@reviewer_router.put("/reviews/{id}")
def save_review(state: State, person: Person, id: int, body: SaveRequest) -> Any:
    return state.review.save_answer(state.grading.images[id], person, body.answer, body.replaces)


@reviewer_router.get("/agreement")
def get_agreement(state: State) -> Any:
    return exports.compute_agreement(state.grading)


@reviewer_router.get("/{name}.csv")
def download_table(state: State, name: Literal["labels", "marks", "reviews", "changes"]) -> Response:
    grading, images = state.grading, state.grading.images
    table_builders: dict[str, Callable[[], Any]] = {
        "labels": lambda: exports.build_label_table(grading),
        "marks": lambda: exports.build_mark_table(grading),
        "reviews": lambda: exports.build_review_table(images, state.review_answers, grading.protocol),
        "changes": lambda: exports.build_change_table(images, [grading.answers, state.review_answers]),
    }
    content = format_csv(table_builders[name]()).encode(errors="backslashreplace")
    return Response(content, media_type="text/csv", headers={"Content-Disposition": f"attachment; filename={name}.csv"})


@grader_router.get("/queue")
def get_queue(state: State, person: Person) -> Any:
    return state.grading.build_queue(person)


@grader_router.get("/gradings/{id}")
def get_grading(state: State, person: Person, id: int) -> Any:
    return state.grading.serialize_case(state.grading.images[id], person)


@grader_router.put("/gradings/{id}")
def save_grading(state: State, person: Person, id: int, body: SaveRequest) -> Any:
    return state.grading.save_answer(state.grading.images[id], person, body.answer, body.replaces)


def _load_photograph(state: ServerState, id: int) -> Photograph:
    images = state.grading.images
    return Photograph(images.read_content(images[id]))


def _handle_request_error(_: Request, error: Exception) -> JSONResponse:
    message = f"The image cannot be read: {error}." if isinstance(error, UnreadableImageError) else str(error)
    return JSONResponse({"detail": message}, error.status_code if isinstance(error, RequestError) else 422)


def _handle_storage_error(_: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": f"Not saved: {getattr(error, 'strerror', None) or error}."}, 507)


def create_app(state: ServerState) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from another host.
    app = FastAPI(title="fundus", version=__version__, docs_url=None, redoc_url=None)
    app.state.server_state = state
    for router in (common_router, api_router, reviewer_router, grader_router):
        app.include_router(router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for error_type in (RequestError, UnreadableImageError, UserError):
        app.add_exception_handler(error_type, _handle_request_error)
    for storage_error_type in (OSError, sqlite3.OperationalError):
        app.add_exception_handler(storage_error_type, _handle_storage_error)
    app.add_middleware(RequestValidationMiddleware, tokens=state.tokens)
    return app
