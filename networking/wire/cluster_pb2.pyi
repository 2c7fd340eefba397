from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Nothing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("name", "source", "fingerprint", "precision", "digests", "adapters", "recurrent", "rope_switch")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    RECURRENT_FIELD_NUMBER: _ClassVar[int]
    ROPE_SWITCH_FIELD_NUMBER: _ClassVar[int]
    name: str
    source: str
    fingerprint: str
    precision: str
    digests: _containers.RepeatedScalarFieldContainer[str]
    adapters: _containers.RepeatedCompositeFieldContainer[Adapter]
    recurrent: bool
    rope_switch: int
    def __init__(self, name: _Optional[str] = ..., source: _Optional[str] = ..., fingerprint: _Optional[str] = ..., precision: _Optional[str] = ..., digests: _Optional[_Iterable[str]] = ..., adapters: _Optional[_Iterable[_Union[Adapter, _Mapping]]] = ..., recurrent: _Optional[bool] = ..., rope_switch: _Optional[int] = ...) -> None: ...

class Adapter(_message.Message):
    __slots__ = ("name", "source", "fingerprint", "layer_bytes", "driver_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    LAYER_BYTES_FIELD_NUMBER: _ClassVar[int]
    DRIVER_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    source: str
    fingerprint: str
    layer_bytes: int
    driver_bytes: int
    def __init__(self, name: _Optional[str] = ..., source: _Optional[str] = ..., fingerprint: _Optional[str] = ..., layer_bytes: _Optional[int] = ..., driver_bytes: _Optional[int] = ...) -> None: ...

class Holding(_message.Message):
    __slots__ = ("digests", "from_hub", "note", "resting", "from_peers", "edition", "failed")
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    FROM_HUB_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    RESTING_FIELD_NUMBER: _ClassVar[int]
    FROM_PEERS_FIELD_NUMBER: _ClassVar[int]
    EDITION_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    digests: _containers.RepeatedScalarFieldContainer[str]
    from_hub: bool
    note: str
    resting: bool
    from_peers: bool
    edition: str
    failed: bool
    def __init__(self, digests: _Optional[_Iterable[str]] = ..., from_hub: _Optional[bool] = ..., note: _Optional[str] = ..., resting: _Optional[bool] = ..., from_peers: _Optional[bool] = ..., edition: _Optional[str] = ..., failed: _Optional[bool] = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("model", "first_layer", "end_layer")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    END_LAYER_FIELD_NUMBER: _ClassVar[int]
    model: Model
    first_layer: int
    end_layer: int
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., first_layer: _Optional[int] = ..., end_layer: _Optional[int] = ...) -> None: ...

class Stage(_message.Message):
    __slots__ = ("node_id", "node_name", "first_layer", "end_layer", "memory_bytes", "pool")
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    NODE_NAME_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    END_LAYER_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    node_id: str
    node_name: str
    first_layer: int
    end_layer: int
    memory_bytes: int
    pool: str
    def __init__(self, node_id: _Optional[str] = ..., node_name: _Optional[str] = ..., first_layer: _Optional[int] = ..., end_layer: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., pool: _Optional[str] = ...) -> None: ...

class Blueprint(_message.Message):
    __slots__ = ("plan_id", "model", "stages", "context", "kv_tokens", "reason", "spread", "requested_context", "speculate", "draft", "slots", "dtype", "switches")
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    REQUESTED_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    SPECULATE_FIELD_NUMBER: _ClassVar[int]
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SWITCHES_FIELD_NUMBER: _ClassVar[int]
    plan_id: str
    model: Model
    stages: _containers.RepeatedCompositeFieldContainer[Stage]
    context: int
    kv_tokens: int
    reason: str
    spread: bool
    requested_context: int
    speculate: bool
    draft: Model
    slots: int
    dtype: str
    switches: int
    def __init__(self, plan_id: _Optional[str] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., stages: _Optional[_Iterable[_Union[Stage, _Mapping]]] = ..., context: _Optional[int] = ..., kv_tokens: _Optional[int] = ..., reason: _Optional[str] = ..., spread: _Optional[bool] = ..., requested_context: _Optional[int] = ..., speculate: _Optional[bool] = ..., draft: _Optional[_Union[Model, _Mapping]] = ..., slots: _Optional[int] = ..., dtype: _Optional[str] = ..., switches: _Optional[int] = ...) -> None: ...

class PlanId(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class Retirement(_message.Message):
    __slots__ = ("plan_id", "for_good")
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    FOR_GOOD_FIELD_NUMBER: _ClassVar[int]
    plan_id: str
    for_good: bool
    def __init__(self, plan_id: _Optional[str] = ..., for_good: _Optional[bool] = ...) -> None: ...

class Retired(_message.Message):
    __slots__ = ("retired",)
    RETIRED_FIELD_NUMBER: _ClassVar[int]
    retired: bool
    def __init__(self, retired: _Optional[bool] = ...) -> None: ...

class Tally(_message.Message):
    __slots__ = ("stage_s", "steps", "tokens", "guessed", "accepted", "head_s", "draft_s", "hops_s")
    STAGE_S_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    GUESSED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    HEAD_S_FIELD_NUMBER: _ClassVar[int]
    DRAFT_S_FIELD_NUMBER: _ClassVar[int]
    HOPS_S_FIELD_NUMBER: _ClassVar[int]
    stage_s: _containers.RepeatedScalarFieldContainer[float]
    steps: int
    tokens: int
    guessed: int
    accepted: int
    head_s: float
    draft_s: float
    hops_s: float
    def __init__(self, stage_s: _Optional[_Iterable[float]] = ..., steps: _Optional[int] = ..., tokens: _Optional[int] = ..., guessed: _Optional[int] = ..., accepted: _Optional[int] = ..., head_s: _Optional[float] = ..., draft_s: _Optional[float] = ..., hops_s: _Optional[float] = ...) -> None: ...

class Deployment(_message.Message):
    __slots__ = ("blueprint", "state", "failure", "requests", "idle_s", "tally")
    BLUEPRINT_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    IDLE_S_FIELD_NUMBER: _ClassVar[int]
    TALLY_FIELD_NUMBER: _ClassVar[int]
    blueprint: Blueprint
    state: str
    failure: Failure
    requests: int
    idle_s: float
    tally: Tally
    def __init__(self, blueprint: _Optional[_Union[Blueprint, _Mapping]] = ..., state: _Optional[str] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., requests: _Optional[int] = ..., idle_s: _Optional[float] = ..., tally: _Optional[_Union[Tally, _Mapping]] = ...) -> None: ...

class Link(_message.Message):
    __slots__ = ("round_trip_s", "bytes_per_s")
    ROUND_TRIP_S_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    round_trip_s: float
    bytes_per_s: float
    def __init__(self, round_trip_s: _Optional[float] = ..., bytes_per_s: _Optional[float] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("plan_id", "pool", "memory_bytes", "loaded_layers")
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    LOADED_LAYERS_FIELD_NUMBER: _ClassVar[int]
    plan_id: str
    pool: str
    memory_bytes: int
    loaded_layers: int
    def __init__(self, plan_id: _Optional[str] = ..., pool: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., loaded_layers: _Optional[int] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("leases", "deployments", "bytes_per_s", "links", "members", "leaving", "unwanted", "ceilings", "transfers")
    class BytesPerSEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class LinksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Link
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Link, _Mapping]] = ...) -> None: ...
    class CeilingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    LEASES_FIELD_NUMBER: _ClassVar[int]
    DEPLOYMENTS_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    UNWANTED_FIELD_NUMBER: _ClassVar[int]
    CEILINGS_FIELD_NUMBER: _ClassVar[int]
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    leases: _containers.RepeatedCompositeFieldContainer[Lease]
    deployments: _containers.RepeatedCompositeFieldContainer[Deployment]
    bytes_per_s: _containers.ScalarMap[str, float]
    links: _containers.MessageMap[str, Link]
    members: _containers.RepeatedScalarFieldContainer[str]
    leaving: bool
    unwanted: _containers.RepeatedScalarFieldContainer[str]
    ceilings: _containers.ScalarMap[str, int]
    transfers: _containers.RepeatedCompositeFieldContainer[Transfer]
    def __init__(self, leases: _Optional[_Iterable[_Union[Lease, _Mapping]]] = ..., deployments: _Optional[_Iterable[_Union[Deployment, _Mapping]]] = ..., bytes_per_s: _Optional[_Mapping[str, float]] = ..., links: _Optional[_Mapping[str, Link]] = ..., members: _Optional[_Iterable[str]] = ..., leaving: _Optional[bool] = ..., unwanted: _Optional[_Iterable[str]] = ..., ceilings: _Optional[_Mapping[str, int]] = ..., transfers: _Optional[_Iterable[_Union[Transfer, _Mapping]]] = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("model", "source", "done_bytes", "total_bytes", "bytes_per_s")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    model: str
    source: str
    done_bytes: int
    total_bytes: int
    bytes_per_s: float
    def __init__(self, model: _Optional[str] = ..., source: _Optional[str] = ..., done_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ..., bytes_per_s: _Optional[float] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("seed", "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias")
    SEED_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.RepeatedCompositeFieldContainer[TokenValue]
    def __init__(self, seed: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Iterable[_Union[TokenValue, _Mapping]]] = ...) -> None: ...

class TokenValue(_message.Message):
    __slots__ = ("token", "value")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    token: int
    value: float
    def __init__(self, token: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...

class Lexicon(_message.Message):
    __slots__ = ("plan_id", "id", "pieces")
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    plan_id: str
    id: str
    pieces: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, plan_id: _Optional[str] = ..., id: _Optional[str] = ..., pieces: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Grammar(_message.Message):
    __slots__ = ("source", "lexicon_id")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    LEXICON_ID_FIELD_NUMBER: _ClassVar[int]
    source: str
    lexicon_id: str
    def __init__(self, source: _Optional[str] = ..., lexicon_id: _Optional[str] = ...) -> None: ...

class TokenRequest(_message.Message):
    __slots__ = ("plan_id", "tokens", "prompt_length", "max_length", "end_tokens", "sampling", "adapter", "grammar", "alternatives", "echo_from")
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    END_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVES_FIELD_NUMBER: _ClassVar[int]
    ECHO_FROM_FIELD_NUMBER: _ClassVar[int]
    plan_id: str
    tokens: _containers.RepeatedScalarFieldContainer[int]
    prompt_length: int
    max_length: int
    end_tokens: _containers.RepeatedScalarFieldContainer[int]
    sampling: Sampling
    adapter: str
    grammar: Grammar
    alternatives: int
    echo_from: int
    def __init__(self, plan_id: _Optional[str] = ..., tokens: _Optional[_Iterable[int]] = ..., prompt_length: _Optional[int] = ..., max_length: _Optional[int] = ..., end_tokens: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., adapter: _Optional[str] = ..., grammar: _Optional[_Union[Grammar, _Mapping]] = ..., alternatives: _Optional[int] = ..., echo_from: _Optional[int] = ...) -> None: ...

class Odds(_message.Message):
    __slots__ = ("logprob", "likeliest")
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    LIKELIEST_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    likeliest: _containers.RepeatedCompositeFieldContainer[TokenValue]
    def __init__(self, logprob: _Optional[float] = ..., likeliest: _Optional[_Iterable[_Union[TokenValue, _Mapping]]] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("id", "finish", "cached", "odds", "echo")
    ID_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    ODDS_FIELD_NUMBER: _ClassVar[int]
    ECHO_FIELD_NUMBER: _ClassVar[int]
    id: int
    finish: str
    cached: int
    odds: Odds
    echo: bool
    def __init__(self, id: _Optional[int] = ..., finish: _Optional[str] = ..., cached: _Optional[int] = ..., odds: _Optional[_Union[Odds, _Mapping]] = ..., echo: _Optional[bool] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("sequence", "start", "tokens", "pages", "outputs", "adapter", "slot", "passing", "stretched")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    PASSING_FIELD_NUMBER: _ClassVar[int]
    STRETCHED_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    start: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    pages: _containers.RepeatedScalarFieldContainer[int]
    outputs: int
    adapter: str
    slot: int
    passing: int
    stretched: bool
    def __init__(self, sequence: _Optional[int] = ..., start: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., pages: _Optional[_Iterable[int]] = ..., outputs: _Optional[int] = ..., adapter: _Optional[str] = ..., slot: _Optional[int] = ..., passing: _Optional[int] = ..., stretched: _Optional[bool] = ...) -> None: ...

class StateOp(_message.Message):
    __slots__ = ("action", "slot", "snapshot")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNSPECIFIED: _ClassVar[StateOp.Action]
        SNAPSHOT: _ClassVar[StateOp.Action]
        RESTORE: _ClassVar[StateOp.Action]
    UNSPECIFIED: StateOp.Action
    SNAPSHOT: StateOp.Action
    RESTORE: StateOp.Action
    ACTION_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    action: StateOp.Action
    slot: int
    snapshot: int
    def __init__(self, action: _Optional[_Union[StateOp.Action, str]] = ..., slot: _Optional[int] = ..., snapshot: _Optional[int] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("id", "segments", "tensors", "state_ops")
    class TensorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    STATE_OPS_FIELD_NUMBER: _ClassVar[int]
    id: int
    segments: _containers.RepeatedCompositeFieldContainer[Segment]
    tensors: _containers.MessageMap[str, Tensor]
    state_ops: _containers.RepeatedCompositeFieldContainer[StateOp]
    def __init__(self, id: _Optional[int] = ..., segments: _Optional[_Iterable[_Union[Segment, _Mapping]]] = ..., tensors: _Optional[_Mapping[str, Tensor]] = ..., state_ops: _Optional[_Iterable[_Union[StateOp, _Mapping]]] = ...) -> None: ...

class Hop(_message.Message):
    __slots__ = ("plan_id", "stage", "step", "error", "stage_s")
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    STAGE_S_FIELD_NUMBER: _ClassVar[int]
    plan_id: str
    stage: int
    step: Step
    error: str
    stage_s: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, plan_id: _Optional[str] = ..., stage: _Optional[int] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., error: _Optional[str] = ..., stage_s: _Optional[_Iterable[float]] = ...) -> None: ...
