"""For each task: the graphs that are exported, and the trials that show them right."""

from embpack.exporters.graphs.base import Comparison, Graph, Interface, Run
from embpack.exporters.graphs.encoders import EncoderInterface
from embpack.exporters.graphs.language import LanguageInterface
from embpack.exporters.graphs.modules import ModuleInterface
from embpack.exporters.graphs.seq2seq import Seq2SeqInterface
from embpack.exporters.graphs.vision import CaptionsInterface, TowersInterface
from embpack.exporters.job import ExportJob, Kind

__all__ = ["Comparison", "Graph", "Interface", "Run", "graphs_of", "interface_of"]

_INTERFACES: dict[Kind, type[Interface]] = {
    "module": ModuleInterface,
    "causal": LanguageInterface,
    "encoder": EncoderInterface,
    "encoder-decoder": Seq2SeqInterface,
    "vision-language": CaptionsInterface,
    "dual-encoder": TowersInterface,
}


def interface_of(job: ExportJob) -> Interface:
    """The same one for a job, since making its graphs runs the model."""
    return job.memo.setdefault("interface", _INTERFACES[job.kind](job))


def graphs_of(job: ExportJob) -> list[Graph]:
    return interface_of(job).graphs
