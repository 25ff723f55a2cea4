"""What people head their columns, as `plain_name` spells it, best first."""

ID_HEADINGS = (
    "itemid recordid productid sku skuid id 商品id 产品id 商品编号 产品编号 商品编码 产品编码 "
    "物料编码 货号 编号 productcode itemno item product"
)
NAME_HEADINGS = (
    "propertyname property attributename attribute properties attributes 属性名 属性名称 属性 "
    "参数名 参数名称 参数"
)
