"""Invented properties and values, in Chinese and English."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple


class Fact(NamedTuple):
    """`figure` draws a value less its `unit`. With none, the value is one of `words`."""

    chinese: str
    english: str
    unit: str = ""
    figure: Callable[[Random], str] | None = None
    words: str = ""  # Chinese=English, parted by semicolons

    def name(self, language: str) -> str:
        return self.chinese if language == "zh" else self.english

    def draw(self, random: Random, language: str) -> str:
        if self.figure:
            return self.figure(random)
        return random.choice(self.words.split(";")).split("=")[language != "zh"]


def _between(low: float, high: float, places: int = 0) -> Callable[[Random], str]:
    return lambda random: f"{random.uniform(low, high):.{places}f}"


def _one_of(text: str) -> Callable[[Random], str]:
    return lambda random: random.choice(text.split("|"))


def _model(random: Random) -> str:
    letters = "".join(random.choices("ABCDEFGHJKLMNPRSTUVWXYZ", k=random.randint(2, 3)))
    return f"{letters}{random.randint(1, 9)}-{random.randint(10, 400)}"


MODEL = Fact("型号", "Model", figure=_model)
# Some names hold others, and some differ in one character, as on real sheets.
FACTS = (
    Fact("额定电压", "Rated voltage", "V", _one_of("12|24|36|110|220|380|660|100-240|220/380")),
    Fact("输入电流", "Input current", "A", _between(0.2, 40, 1)),
    Fact("输出电流", "Output current", "A", _between(0.2, 40, 1)),
    Fact("功率", "Power", "kW", _between(0.1, 90, 2)),
    Fact("最大功率", "Peak power", "kW", _between(90, 200, 1)),
    Fact("功率因数", "Power factor", "", _between(0.6, 0.99, 2)),
    Fact("频率", "Frequency", "Hz", _one_of("50|60|400|50/60")),
    Fact("转速", "Speed", "r/min", _between(700, 12000)),
    Fact("净重", "Net weight", "kg", _between(0.3, 250, 1)),
    Fact("毛重", "Gross weight", "kg", _between(251, 400, 1)),
    Fact("厚度", "Thickness", "mm", _between(0.3, 30, 1)),
    Fact("内径", "Inner diameter", "mm", _between(4, 90)),
    Fact("外径", "Outer diameter", "mm", _between(91, 400)),
    Fact("流量", "Flow", "m³/h", _between(1, 300, 1)),
    Fact("扬程", "Head", "m", _between(5, 120)),
    Fact("公称压力", "Pressure", "MPa", _one_of("0.6|1.0|1.6|2.5|4.0|6.3|10|16")),
    Fact(
        "外形尺寸", "Dimensions", "mm", lambda r: "×".join(str(r.randint(20, 900)) for _ in "xyz")
    ),
    Fact(
        "工作温度", "Temperature", "℃", lambda r: f"-{r.randint(1, 8) * 5}~{r.randint(8, 40) * 5}"
    ),
    Fact("噪音", "Noise", "dB", lambda r: f"≤{r.randint(35, 85)}"),
    Fact("误差", "Tolerance", "%", lambda r: f"±{r.choice(['0.1', '0.5', '1', '2.5', '5'])}"),
    Fact("绝缘电阻", "Insulation", "MΩ", lambda r: f"≥{r.choice([20, 50, 100, 500])}"),
    Fact("防护等级", "Protection", figure=_one_of("IP20|IP44|IP54|IP55|IP65|IP67|IP68")),
    Fact("接口", "Port", figure=_one_of("DN15|DN25|DN50|DN150|G1/2|G3/4|M12×1.5|M20×1.5")),
    Fact(
        "材质",
        "Material",
        words="铸铁=Cast iron;黄铜=Brass;316L不锈钢=SUS316L;304不锈钢=SUS304;PA66=PA66",
    ),
    Fact("颜色", "Colour", words="深蓝色=Dark blue;银灰色=Silver;黑色=Black;橙色=Orange"),
    Fact("安装方式", "Mounting", words="法兰=Flange;导轨=Rail;壁挂=Wall;螺纹=Threaded"),
    Fact("驱动", "Drive", words="手动=Manual;气动=Pneumatic;电动=Electric;液压=Hydraulic"),
    Fact("防爆", "Explosion proof", words="支持=Yes;不支持=No"),
    Fact("产地", "Origin", words="浙江温州=Wenzhou;江苏无锡=Wuxi;广东佛山=Foshan"),
)
KINDS = ("离心泵=Centrifugal pump", "电动机=Electric motor", "球阀=Ball valve", "电源=Power supply")
BRANDS = ("岭川=Lingchuan", "瓯江=Oujiang", "北辰=Beichen", "恒岳=Hengyue")
TITLES = ("产品参数=Specifications", "技术参数=Technical data", "规格一览=At a glance")
SLOGANS = (
    "功率强劲 持久耐用=Power you can rely on",
    "累计销量10000+台=Over 10000 sold",
    "24小时内发货=Ships in 24 hours",
    "20年老厂 材质放心=20 years of material know-how",
    "限时优惠 立减50元=Save 15% this week",
    "转速稳定 低噪音=Steady speed, low noise",
)
FOOTNOTES = (
    "注：手工测量，存在1-2mm偏差=Measured by hand, within 1-2 mm",
    "以实物为准=Subject to change",
)
