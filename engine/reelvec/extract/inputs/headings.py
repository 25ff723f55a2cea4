"""What people head their columns, as `plain_name` spells it, best first."""

import re

from reelvec.tables import plain_name

ID_HEADINGS = (
    "itemid recordid productid sku skuid id 商品id 产品id 商品编号 产品编号 商品编码 产品编码 "
    "物料编码 货号 编号 productcode itemno item product"
)
NAME_HEADINGS = (
    "propertyname property attributename attribute properties attributes 属性名 属性名称 属性 "
    "参数名 参数名称 参数"
)
CATEGORY_HEADINGS = "catename category leafcategory 类目 品类 分类 类别"
TOP_CATEGORY_HEADINGS = "cate1name topcategory 一级类目"
UNIT_HEADINGS = "unit units 单位"
_IMAGES = re.compile(
    r"(main|detail|product)?(image|img|photo|picture)s?(path|file|folder|dir|url|name)?s?\d*"
    r"|(商品|产品)?(图片|主图|详情图)(路径|文件夹|目录|地址)?\d*|(folder|path|file|pdf|datasheet)s?|文件夹"
)
# What a cell reads as, when Excel or WPS shows a picture in it.
PICTURE_CELL = re.compile(r"#VALUE!|=?(_xlfn\.)?DISPIMG\(.*")
_ROW_NUMBERS = re.compile(r"unnamed\d+|index|no|row|序号")


def heads_images(heading: str) -> bool:
    return bool(_IMAGES.fullmatch(plain_name(heading)))


def heads_row_numbers(heading: str) -> bool:
    return heading == "#" or bool(_ROW_NUMBERS.fullmatch(plain_name(heading)))
