"""What a chat template writes around the assistant's answer, and the token at which generation stops."""

from dataclasses import dataclass

from benday.data.chats import ChatTemplate
from benday.data.tokenizer import Tokenizer

QUESTION, ANSWER = "Which question?", "This answer."


@dataclass(frozen=True)
class AnswerFormat:
    """After the generation prompt, a tuned model writes `opening`, its answer, `closing` and the token `stop`."""

    opening: str  # such as an empty thought
    closing: str  # such as a space
    #: None only if the template closes an answer with no token of its own, and the model has no end token either.
    stop: int | None
    #: If not, training puts the model's end token after each answer, because nothing else would stop it.
    template_writes_stop: bool


def answer_format(template: ChatTemplate, tokenizer: Tokenizer, end_token: int | None) -> AnswerFormat:
    """Find the format by rendering one exchange. `end_token` is the model's own end-of-text token."""
    question = {"role": "user", "content": QUESTION}
    prompt = template.render([question], awaits_answer=True)
    before, found, after = template.render([question, {"role": "assistant", "content": ANSWER}]).rpartition(ANSWER)
    opening = before.removeprefix(prompt) if before.startswith(prompt) else ""

    # Some tokenizers hold their turn marker as an added token that is not called special.
    following = tokenizer.ids_of([after])[0] if found else []
    markers = [token for token in following if token in tokenizer.added_tokens]
    markers = [token for token in markers if tokenizer.added_tokens[token].strip()]
    markers = [token for token in markers if tokenizer.added_tokens[token] in after]  # not the unknown token
    special = [token for token in markers if token in tokenizer.special_ids]
    if not markers:
        return AnswerFormat(opening, "", end_token, template_writes_stop=False)
    stop = special[0] if special else markers[-1]
    return AnswerFormat(opening, after.partition(tokenizer.added_tokens[stop])[0], stop, template_writes_stop=True)
