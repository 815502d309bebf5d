"""The matrix as it is written."""

from typing import Annotated, Any, Literal

from packaging.utils import canonicalize_name
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    WithJsonSchema,
    model_validator,
)

from smokehouse.document import fold_key
from smokehouse.engines.vllm.backends import find_backend
from smokehouse.hardware.targets import arches_of, find_target
from smokehouse.matrix import fields as f
from smokehouse.matrix.pins import Invalid

GITHUB_ISSUER = "https://token.actions.githubusercontent.com"
_BY_TARGET = f.distinct_keys(lambda key: f"{find_target(key) or key} {arches_of([key])}")
_BY_BACKEND = f.distinct_keys(lambda key: str(find_backend(key) or key))
_BY_PACKAGE = f.distinct_keys(canonicalize_name)

Pins = Annotated[list[f.PinText], f.ONE_OR_MORE]
Targets = Annotated[list[f.TargetName], f.ONE_OR_MORE]
Variables = Annotated[dict[f.VariableName, f.VariableValue], AfterValidator(f.no_credentials)]
Labels = Annotated[list[f.RunnerLabel], f.ONE_OR_MORE, Field(min_length=1)]
Files = Annotated[list[f.Text], f.ONE_OR_MORE, Field(min_length=1)]
Requirements = Annotated[list[f.Text], f.ONE_OR_MORE]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=fold_key)

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, written: Any) -> Any:
        if not isinstance(written, dict):
            return written
        f.distinct_keys(fold_key).func(written)  # type: ignore[call-arg]
        known = set(map(fold_key, cls.model_fields))
        return {
            fold_key(key): value
            for key, value in written.items()
            if value is not None or fold_key(key) not in known
        }


class Index(_Section):
    url: f.Address = Field(description="A simple index, with no credentials.")
    packages: Annotated[list[f.PackageName], f.ONE_OR_MORE] = Field(
        min_length=1, description="Installed, and from this index alone."
    )


class Waiver(_Section):
    rule: f.RuleName
    package: f.PackageName = Field(description="As the finding names it.")
    reason: f.Reason
    until: f.Day = Field(description="The last day on which the waiver holds.")
    targets: Targets = Field([], description="Default: all.")


class FailureWaiver(_Section):
    digest: f.DigestStart = Field(description="The image's, or its first 12 digits or more.")
    check: f.Text = Field(description="As the result names it.")
    reason: f.Reason
    targets: Targets = Field([], description="Default: all.")


class SourceBuild(_Section):
    patches: Annotated[list[f.Text], f.ONE_OR_MORE] = Field([], description="Applied in order.")
    env: Variables = Field({}, description="Variables of the build, such as MAX_JOBS.")


class Model(_Section):
    path: f.Text = Field(
        "", description="A folder with the model, or its configuration alone. Or give `hub`."
    )
    hub: f.HubName = Field("", description="A model on Hugging Face's hub, which the lock pins.")
    args: Annotated[list[f.Argument], f.ONE_OR_MORE] = Field([], description="For `vllm serve`.")
    targets: Targets = Field([], description="Default: all.")
    gpus: f.Count = Field(1, description="How many cards it takes.")
    prompt: str = Field("The capital of France is", description="Completed with no sampling.")
    expect: str = Field("", description="What the completion must contain.")
    requests: f.Text = Field("", description="A file of requests to send, as JSON lines.")

    @property
    def may_have_weights(self) -> bool:
        return not (self.hub or self.path.endswith(".json"))


class Settings(_Section):
    python: Annotated[list[f.Python], f.ONE_OR_MORE] = Field([], description="Such as 3.11.")
    base: f.Text = Field("", description="An image with glibc, by tag or digest.")
    arch: f.Arch = Field("", description="x86_64 or aarch64. Default: that of the targets' hosts.")
    cuda: Annotated[list[f.Cuda], f.ONE_OR_MORE] = Field(
        [], description="Checked against the wheels."
    )
    vllm: Pins = Field([], description="A version, a wheel's address or a local wheel.")
    torch: Pins = Field([], description="Left out, it follows what vLLM declares.")
    xformers: Pins = Field([], description="Left out, it follows what vLLM declares.")
    flashinfer: Pins = Field([], description="Left out, it follows what vLLM declares.")
    as_of: f.AsOf = Field("", description="Nothing uploaded after this day is resolved; or none.")
    targets: Annotated[list[f.TargetName], f.ONE_OR_MORE] = Field(
        [], description="The hardware that the image is for."
    )
    backends: Annotated[dict[f.BackendName, Targets], _BY_BACKEND] = Field(
        {}, description="Backends that are promised, each with its targets."
    )
    driver: f.Driver | Annotated[dict[f.TargetName, f.Driver], _BY_TARGET] = Field(
        {}, description="The fleet's oldest driver, for all targets or for each."
    )
    packages: Requirements = Field([], description="More requirements, wheels or git commits.")
    constraints: Requirements = Field([], description="Bounds on versions, which install nothing.")
    overrides: Requirements = Field([], description="Pins forced against a declared requirement.")
    omit: Annotated[dict[f.PackageName, f.Reason], _BY_PACKAGE] = Field(
        {}, description="Dependencies that are left out, each with its reason."
    )
    apt: Annotated[list[f.AptPackage], f.ONE_OR_MORE] = Field(
        [], description="More packages of Debian or Ubuntu."
    )
    env: Variables = Field(
        {}, description="Variables of the image. A backend forced here is a promise."
    )
    indexes: dict[f.IndexName, Index] = Field({}, description="Indexes tied to named packages.")
    template: f.Text = Field("", description="A Jinja template that extends Smokehouse's.")
    source: SourceBuild = Field(SourceBuild(), description="For a CPU build from vLLM's sdist.")
    patches: Annotated[dict[f.PackageName, Files], _BY_PACKAGE] = Field(
        {}, description="For each package, diffs of its Python files, applied in order."
    )
    compat: f.Switch = Field(False, description="Ship NVIDIA's libraries for older drivers.")
    toolkit: f.Switch = Field(False, description="Ship an nvcc, where no wheel gives one.")
    bake: f.Switch = Field(False, description="Ship what the first start would compile.")
    features: Annotated[list[f.Feature], f.ONE_OR_MORE] = Field(
        [], description="What every backend in use must be able to do."
    )
    models: dict[f.ModelName, Model] = Field({}, description="Your own, for launch and forward.")
    waive: list[Waiver] = Field([], description="Findings of the audit that are accepted.")
    waive_failures: list[FailureWaiver] = Field(
        [], description="Failures that no longer block one image's release."
    )
    require: f.RungName | Annotated[dict[f.TargetName, f.RungName], _BY_TARGET] = Field(
        {},
        description="The rung that a release needs, of all targets or of each. Default: forward.",
    )
    runners: Annotated[dict[f.TargetName, Labels], _BY_TARGET] = Field(
        {}, description="The labels of the GitHub runner that has a target's hardware."
    )
    exclude: list[dict[f.Text, f.PinText]] = Field(
        [], description="Combinations of listed pins that are dropped."
    )


class Sign(_Section):
    key: f.Text = Field("", description="cosign's public key: a file, or a KMS address.")
    identity: f.Text = Field(
        "", description="With no key: `workflow`, or a certificate's identity."
    )
    issuer: f.Text = Field(GITHUB_ISSUER, description="Of that identity. Default: GitHub's.")

    @model_validator(mode="after")
    def _one_way(self) -> "Sign":
        if bool(self.key) == bool(self.identity):
            raise Invalid("`sign` needs `key` or `identity`.", "give one of the two.")
        return self


class VulnerabilityWaiver(_Section):
    id: f.Text = Field(description="Such as CVE-2026-1234, or the GHSA of it.")
    package: f.Text = Field("", description="Default: any.")
    reason: f.Reason
    until: f.Day = Field(description="The last day on which the waiver holds.")


class Vulnerabilities(_Section):
    severity: f.Severity = Field("high", description="Findings at or above it block a release.")
    only_fixed: f.Switch = Field(False, description="Let only findings that have a fix block.")
    database_days: f.Count = Field(5, description="An older database gives no pass.")
    waive: list[VulnerabilityWaiver] = Field([], description="Findings that are accepted.")
    skip_base: f.Reason | None = Field(None, description="Why an unlisted base needs no scan.")


class MatrixFile(_Section):
    format: Annotated[Literal["1"], WithJsonSchema({"enum": [1, "1"]})]
    registry: f.Registry | None = Field(None, description="The repository that images go to.")
    repository: f.Address | None = Field(None, description="This folder's, which images link to.")
    sign: Sign | None = Field(None, description="How results and releases are signed.")
    vulnerabilities: Vulnerabilities | None = Field(None, description="What a scan may not find.")
    defaults: Settings = Field(Settings(), description="What every stack starts from.")
    stacks: dict[f.Text, Settings] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _no_empty_safeguard(cls, written: Any) -> Any:
        """Elsewhere an empty key is an absent one. Here that would turn a check off in silence."""
        for key, value in written.items() if isinstance(written, dict) else ():
            if fold_key(key) in ("sign", "vulnerabilities") and value is None:
                raise Invalid(f"`{key}` is empty.", "fill it in, or remove it.")
        return written


def json_schema() -> dict[str, Any]:
    schema = MatrixFile.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        for entry in section["properties"].values():
            entry.pop("default", None)
            entry.pop("title", None)
            _allow_one_for_a_list(entry)
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return header | schema | {"title": "Smokehouse matrix"}


def _allow_one_for_a_list(entry: dict[str, Any]) -> None:
    if entry.get("type") == "array" and entry["items"].get("type") != "object":
        item = entry.pop("items")
        entry["anyOf"] = [item, {"type": entry.pop("type"), "items": item}]
    elif isinstance(values := entry.get("additionalProperties"), dict):
        _allow_one_for_a_list(values)
