"""What a chat template writes around the assistant's answer, and the token at which generation stops."""

from dataclasses import dataclass

from benday.data.chat.template import ASSISTANT, ChatTemplate
from benday.data.processors.tokenizer import Tokenizer

QUESTION, ANSWER = "Which question?", "This answer."
#: The generation prompts of some reasoning models end by opening a thought.
THOUGHT_START, THOUGHT_END = "<think>", "</think>"


@dataclass(frozen=True)
class AnswerFormat:
    """A prompt ends in `header`. A tuned model then writes `opening`, its answer, `closing` and the token `stop`."""

    header: str  # all that follows the user's text
    opening: str  # such as an empty thought
    closing: str  # such as a space
    #: The template's own token, or else the model's end token. None if there is neither.
    stop: int | None
    #: What stands between the user's text and the answer in a finished conversation.
    lead: str

    def completion(self, prompt: str, answer: str) -> str:
        """Return what the model is to write after the prompt for this answer, before `closing` and the token `stop`."""
        if opens_thought(prompt) and THOUGHT_END in answer:
            return answer.lstrip().removeprefix(THOUGHT_START).lstrip()
        if opens_thought(self.header) and not opens_thought(prompt):  # as after a tool's result
            return answer
        has_own_thought = THOUGHT_END in self.opening and THOUGHT_END in answer
        return answer if has_own_thought else self.opening + answer


def opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(THOUGHT_START)


def _closing_token(after_answer: str, tokenizer: Tokenizer) -> int | None:
    """Return the token that ends the turn. Some tokenizers have it as an added token that is not called special."""
    markers = []
    for token in tokenizer.ids_of([after_answer])[0]:
        spelling = tokenizer.added_tokens.get(token, "")
        if spelling.strip() and spelling in after_answer:  # the unknown token is not spelled there
            markers.append(token)
    special = [token for token in markers if token in tokenizer.special_ids]
    if special:
        return special[0]
    return markers[-1] if markers else None


def answer_format(template: ChatTemplate, tokenizer: Tokenizer, end_token: int | None) -> AnswerFormat:
    """Find the format by rendering one exchange. `end_token` is the model's own end-of-text token."""
    question, answer = {"role": "user", "content": QUESTION}, {"role": ASSISTANT, "content": ANSWER}
    header = template.render([question], awaits_answer=True).rpartition(QUESTION)[2]
    between, _, after = template.render([question, answer]).rpartition(QUESTION)[2].partition(ANSWER)
    opening = between.removeprefix(header) if between.startswith(header) else ""
    if opens_thought(header) and THOUGHT_END not in opening:
        _, thought_end, gap = between.partition(THOUGHT_END)
        opening = thought_end + gap or f"\n{THOUGHT_END}\n\n"
    stop = _closing_token(after, tokenizer)
    if stop is None:
        return AnswerFormat(header, opening, "", end_token, between)
    return AnswerFormat(header, opening, after.partition(tokenizer.added_tokens[stop])[0], stop, between)
