"""A conversation between a user and a model."""

from collections.abc import Generator, Sequence

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.data.chat.template import ASSISTANT, Message
from benday.tasks.jobs.generating import Generation, user_message

#: A model keeps at least this share of its context for the messages, however long an answer may be.
LEAST_SHARE_FOR_MESSAGES = 0.75


class Dialogue:
    """Keeps the messages so far, and forgets the oldest when the model's context is full."""

    def __init__(
        self, generation: Generation, system: str | None, max_new_tokens: int, images: Sequence[PathLike] = ()
    ) -> None:
        """The `images` are shown in the oldest question that is remembered."""
        self._images = images
        self._generation, self._max_new_tokens = generation, max_new_tokens
        self._system: list[Message] = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []  # pairs of a question and its answer
        generation.prompt_length(self._messages([], user_message("Hello")))  # a refusal comes now

    def _messages(self, turns: list[Message], question: Message) -> list[Message]:
        first, *later = *turns, question
        return [*self._system, user_message(first["content"], self._images), *later]

    def _turns_that_fit(self, question: Message) -> list[Message]:
        """Return the earlier turns for which the context has room, beside the question and its answer."""
        generation, turns = self._generation, self._turns
        context = generation.context_length
        if context is None:
            return turns
        room = max(context - self._max_new_tokens, int(context * LEAST_SHARE_FOR_MESSAGES))
        if generation.prompt_length(self._messages(turns, question)) <= room:
            return turns
        if (length := generation.prompt_length(self._messages([], question))) >= context:
            raise InputError(
                f"This message takes {length:,} tokens, and the model's context is {context:,}. Shorten it."
            )
        # What is left must be read again, so half of the room is freed, and the next turns can use the KV cache.
        while turns and generation.prompt_length(self._messages(turns, question)) > room // 2:
            turns = turns[2:]
        if forgotten := len(self._turns) - len(turns):
            generation.notes.append(
                f"The model's context of {context:,} tokens is full, so it forgets {forgotten:,} old messages."
            )
        return turns

    def answer(self, text: str) -> Generator[str, None, None]:
        """Yield the answer as it grows. If the caller stops early, the conversation keeps what was yielded."""
        question = user_message(text)
        self._turns = self._turns_that_fit(question)
        messages = self._messages(self._turns, question)
        answer, is_whole = "", False
        try:
            for piece in self._generation.stream(messages, self._max_new_tokens):
                answer += piece
                yield piece
            is_whole = True
        finally:
            if answer or is_whole:
                self._turns += [question, {"role": ASSISTANT, "content": answer}]
