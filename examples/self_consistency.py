"""Ask a language model one question several times, and stop once its answers agree.

It works with any OpenAI-compatible server, and needs ``pip install openai``:

    python examples/self_consistency.py --base-url URL --model NAME "What is 12 times 12?"

The key, if the server needs one, comes from OPENAI_API_KEY. The server must really sample: one that
decodes greedily repeats itself, and every poll then looks unanimous.
"""

import argparse
import asyncio
import os
import re
from decimal import Decimal

from openai import AsyncOpenAI, OpenAIError

import earlyvote


def last_number(reply: str) -> Decimal | None:
    """Reduce a reply to its answer, so that equal answers count together. None abstains."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", re.sub(r"(?<=\d),(?=\d{3})", "", reply))
    return Decimal(numbers[-1]) if numbers else None


async def main(given: argparse.Namespace) -> None:
    key = os.environ.get("OPENAI_API_KEY", "unused")
    async with AsyncOpenAI(base_url=given.base_url, api_key=key) as client:

        async def ask() -> Decimal | None:
            reply = await client.chat.completions.create(
                model=given.model,
                messages=[{"role": "user", "content": given.question}],
                temperature=0.8,  # The votes must be independent samples.
                max_tokens=given.max_tokens,
            )
            choice = reply.choices[0]
            # A reply that was cut off has not reached its answer.
            return (
                None
                if choice.finish_reason == "length"
                else last_number(choice.message.content or "")
            )

        try:
            result = await earlyvote.apoll(ask, given.max_votes, max_concurrency=given.concurrency)
        except OpenAIError as error:
            raise SystemExit(f"{error} Votes so far: {error.poll_result.tally}") from None
    print(f"answer: {result.answer} (score {result.score:.3f})")
    print(f"votes spent: {result.n_votes} of {given.max_votes}")
    print("tally:", ", ".join(f"{answer}: {votes}" for answer, votes in result.tally.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Poll a language model for a numeric answer.")
    parser.add_argument("question")
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--max-votes", type=int, default=40)
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--concurrency", type=int, default=8)
    asyncio.run(main(parser.parse_args()))
