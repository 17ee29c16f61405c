"""One module or package for each forecaster.

A network subclasses `stream.models.base.Network` and is registered in `networks`. A non-neural
ensemble member subclasses `stream.models.member.MemberForecaster` and is registered in `members`.
"""
