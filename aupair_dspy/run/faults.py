"""What a provider's error means. The HTTP status is trusted first, as litellm classes some errors by their wording."""

import re

import dspy
from dspy.clients.engines.litellm_errors import retry_after_seconds

_FILTERED = re.compile(r"content[ _](filter|policy|management)|flagged as potentially violating", re.IGNORECASE)


def _status(error: BaseException) -> int:
    return getattr(error, "status", None) or 0


def is_rate_limit(error: BaseException) -> bool:
    """Whether the provider asks for fewer requests. A 429 for an empty account is not that."""
    return isinstance(error, dspy.LMRateLimitError) or (_status(error) == 429 and is_transient(error))


def is_transient(error: BaseException) -> bool:
    """Whether the error may pass. A body that cannot be read is such an error, though DSPy gives up on it."""
    if not isinstance(error, dspy.LMError) or isinstance(error, dspy.LMBillingError | dspy.ContextWindowExceededError):
        return False
    if _status(error) >= 400:
        return _status(error) in (408, 409, 429) or _status(error) >= 500
    return dspy.is_retryable_lm_error(error) or type(error) in (dspy.LMProviderError, dspy.LMUnexpectedError)


def is_about_the_prompt(error: BaseException) -> bool:
    """Whether this prompt alone was turned down, as too long or by a content filter. That is an answer, scoring 0."""
    filtered = isinstance(error, dspy.LMInvalidRequestError) and _FILTERED.search(f"{error} {error.provider_code}")
    return isinstance(error, dspy.ContextWindowExceededError) or bool(filtered)


def is_about_temperature(error: BaseException) -> bool:
    """Whether the model does not take the temperature that it was given."""
    refused = isinstance(error, dspy.LMInvalidRequestError | dspy.LMUnsupportedFeatureError)
    return refused and "temperature" in str(error).lower()


def may_be_billed(error: BaseException) -> bool:
    """Whether the provider may have done the work, its answer being lost on the way."""
    if isinstance(error, dspy.LMTimeoutError | dspy.LMTransportError):
        return True
    refusals = (dspy.LMServerError, dspy.LMRateLimitError, dspy.LMInvalidRequestError, dspy.LMUnsupportedFeatureError)
    return _status(error) < 400 and not isinstance(error, refusals)


def retry_after(error: BaseException | None) -> float:
    """Return the seconds that the provider asked us to wait, or 0. DSPy loses the header of some litellm errors."""
    while error is not None:
        headers = getattr(error, "litellm_response_headers", None) or {}
        if seconds := getattr(error, "retry_after", None) or retry_after_seconds(headers.get("retry-after")):
            return float(seconds)
        error = error.__cause__
    return 0.0
