from jagrec.tasks.ranking.model import RankingModel as TabularModel  # noqa: F401
