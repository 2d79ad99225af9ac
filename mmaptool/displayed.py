"""How results show themselves to `print` and in a notebook."""

from __future__ import annotations


class Displayed:
    """A Displayed result prints as a short summary, and shows in a notebook as its page does.

    The wording is in `display`, far above the results themselves, so it is imported only when it is asked for.
    """

    def __str__(self) -> str:
        from mmaptool.display.results import summary_of

        return summary_of(self)

    def _repr_html_(self) -> str:
        from mmaptool.display.results import fragment_of

        return fragment_of(self)
