"""The Modelfile from which Ollama makes a model of a GGUF file.

Ollama's templates are Go's, so the model's Jinja template cannot be handed on. It is rendered on trial conversations
to find the text that stands between two messages, for each pair of roles. The Go template writes that text.
"""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import pairwise

from benday.base.errors import InputError
from benday.data.chat.template import ASSISTANT, ChatTemplate
from benday.models.gguf.prompts import Prompts
from benday.models.gguf.sampling import ollama_parameters

#: The first line goes on with a digest of the others, by which a later write can tell that the user has edited them.
HEADING = "# Benday writes this file anew with the GGUF file."
START, END, SYSTEM, USER = "start", "end", "system", "user"
#: Each group of conversations is taken only if it agrees with itself and with those before it.
TRIALS = (
    [[USER]],
    [[USER, ASSISTANT, USER], [USER, ASSISTANT, USER, ASSISTANT, USER]],
    [[SYSTEM, USER], [SYSTEM, USER, ASSISTANT, USER]],
    [[SYSTEM, ASSISTANT, USER]],
    [[ASSISTANT, USER]],
    [[USER, ASSISTANT, SYSTEM, USER]],
)

#: The text between two messages, by their roles.
Joints = dict[tuple[str, str], str]


def modelfile(gguf_name: str, prompts: Prompts) -> str | None:
    """Return the text of the Modelfile, or None if Ollama cannot be given the model's chat template."""
    template = "{{ .Prompt }}"
    if prompts.template and prompts.chat is not None:
        if not (joints := _joints_of(prompts.template)):
            return None
        if prompts.added_start is not None:  # Ollama adds it, and would not take it off the template's text first
            start = prompts.tokenizer.spelled(prompts.added_start)
            joints |= {roles: text.removeprefix(start) for roles, text in joints.items() if roles[0] == START}
        template = _go_template(joints)
    lines = [f"FROM ./{gguf_name}", f'TEMPLATE """{template}"""']
    for token in prompts.ends:
        spelling = prompts.tokenizer.added_tokens.get(token, "")  # an ordinary token's text is inside other tokens too
        if spelling.strip() and spelling.isprintable() and '"' not in spelling:  # the file has no way to escape those
            lines.append(f'PARAMETER stop "{spelling}"')
    lines += [f"PARAMETER {name} {value}" for name, value in ollama_parameters(prompts.generation).items()]
    return _with_heading("\n".join(lines) + "\n")


def is_edited(text: str) -> bool:
    """Return whether a Modelfile has been changed since `modelfile` returned it."""
    return text != _with_heading(text.partition("\n")[2])


def _with_heading(body: str) -> str:
    return f"{HEADING} Digest: {hashlib.sha256(body.encode()).hexdigest()[:16]}\n{body}"


def _joints_of(template: ChatTemplate) -> Joints:
    joints: Joints = {}
    for conversations in TRIALS:
        extended = dict(joints)
        for roles in conversations:
            found = _joints_in(template, roles)
            if not found or any(extended.setdefault(pair, text) != text for pair, text in found):
                break
        else:
            joints = extended
    return joints


def _joints_in(template: ChatTemplate, roles: Sequence[str]) -> list[tuple[tuple[str, str], str]]:
    """Return the texts around the messages of one conversation, or none if the template refuses or reorders it."""
    contents = [f"Message number {number}." for number in range(len(roles))]
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
    try:
        rest = template.render(messages, awaits_answer=True)
    except InputError:
        return []
    texts = []
    for content in contents:
        if rest.count(content) != 1:
            return []
        before, _, rest = rest.partition(content)
        texts.append(before)
    return list(zip(pairwise([START, *roles, END]), [*texts, rest], strict=True))


def _go_template(joints: Mapping[tuple[str, str], str]) -> str:
    lines = [f'{{{{- $before := "{START}" }}}}', "{{- range .Messages }}"]
    keyword = "if"
    for (before, role), text in joints.items():
        if role != END:
            condition = f'and (eq $before "{before}") (eq .Role "{role}")'
            lines.append(f"{{{{- {keyword} {condition} }}}}{{{{ {_go_string(text)} }}}}")
            keyword = "else if"
    # Calling a string is an error, which is better than a prompt that the model has never seen.
    lines += ['{{- else }}{{ call "unsupported order of roles" }}', "{{- end }}"]
    lines += ["{{- .Content }}{{ $before = .Role }}", "{{- end }}"]
    lines.append(f'{{{{- if eq $before "{USER}" }}}}{{{{ {_go_string(joints[USER, END])} }}}}{{{{ end }}}}')
    return "\n".join(lines)


def _go_string(text: str) -> str:
    """Return a Go literal, in which no text can be read as an action of the template or as the end of its quotes."""
    escapes = {"\\": "\\\\", '"': "\\x22", "\n": "\\n"}
    characters = (escapes.get(char, char if char.isprintable() else f"\\U{ord(char):08x}") for char in text)
    return f'"{"".join(characters)}"'
