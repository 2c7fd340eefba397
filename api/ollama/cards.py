"""A model, as Ollama lists and shows it."""

from api.ollama.replies import moment
from api.service import Card
from inference.text.chat import Json

_NEVER = 4102444800  # the year 2100: a model stays loaded until its memory is needed


def listed(card: Card) -> Json:
    """Open WebUI adds `:latest` to a name without a tag, and then looks for that in the list."""
    name = card.name if ":" in card.name else f"{card.name}:latest"
    entry = {"name": name, "model": name, "modified_at": moment(card.modified_at), "size": card.size_bytes}
    return entry | {"digest": card.digest, "details": _details(card)}


def running(card: Card) -> Json:
    loaded = {"size": card.loaded_bytes, "size_vram": 0, "context_length": card.context, "expires_at": moment(_NEVER)}
    return listed(card) | loaded


def shown(card: Card) -> Json:
    abilities = {"completion": True, "tools": True, "thinking": card.reasons, "insert": card.infills}
    # No template of Ollama's is used. LiteLLM and Continue learn what a model can do from these words in one.
    template = "{{ .System }}{{ .Tools }}{{ .Prompt }}" + "{{ .Suffix }}" * card.infills
    return {
        "modelfile": f"FROM {card.name}\n",
        "parameters": f"num_ctx {card.context}",
        "template": "{{ .Prompt }}" if card.embeds else template,
        "license": "",
        "details": _details(card),
        "model_info": {
            "general.architecture": card.family,
            "general.basename": card.name,
            "general.parameter_count": card.parameters,
            f"{card.family}.context_length": card.context,
            f"{card.family}.embedding_length": card.width,
        },
        "capabilities": ["embedding"] if card.embeds else [name for name, has in abilities.items() if has],
        "modified_at": moment(card.modified_at),
    }


def _details(card: Card) -> Json:
    size = f"{card.parameters / 1e9:.1f}B" if card.parameters >= 1e9 else f"{card.parameters / 1e6:.0f}M"
    return {
        "parent_model": "",
        "format": card.format,
        "family": card.family,
        "families": [card.family] if card.family else [],
        "parameter_size": size if card.parameters else "",
        "quantization_level": card.precision.upper(),
    }
