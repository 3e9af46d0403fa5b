"""One everyday passage in several languages, and a little code. They were written by a model, for this purpose."""

PASSAGES = {
    "English (Latin)": (
        "The train left the station early in the morning. Many people were reading the news on their way to work, and "
        "the children looked out of the window at the river. Tomorrow the weather will be cold, so the government has "
        "asked everyone to stay at home if possible."
    ),
    "German (Latin)": (
        "Der Zug verließ den Bahnhof früh am Morgen. Viele Menschen lasen auf dem Weg zur Arbeit die Nachrichten, und "
        "die Kinder schauten aus dem Fenster auf den Fluss. Morgen wird es kalt, deshalb hat die Regierung alle "
        "gebeten, möglichst zu Hause zu bleiben."
    ),
    "Spanish (Latin)": (
        "El tren salió de la estación temprano por la mañana. Muchas personas leían las noticias de camino al trabajo, "
        "y los niños miraban el río por la ventana. Mañana hará frío, por lo que el gobierno ha pedido a todos que se "
        "queden en casa si es posible."
    ),
    "Russian (Cyrillic)": (
        "Поезд отошёл от станции рано утром. Многие люди читали новости по дороге на работу, а дети смотрели в окно на "
        "реку. Завтра будет холодно, поэтому правительство попросило всех по возможности оставаться дома."
    ),
    "Greek": (
        "Το τρένο έφυγε από τον σταθμό νωρίς το πρωί. Πολλοί άνθρωποι διάβαζαν τις ειδήσεις στον δρόμο για τη δουλειά "
        "και τα παιδιά κοιτούσαν το ποτάμι από το παράθυρο. Αύριο θα κάνει κρύο, γι' αυτό η κυβέρνηση ζήτησε από όλους "
        "να μείνουν στο σπίτι."
    ),
    "Arabic": (
        "غادر القطار المحطة في الصباح الباكر. كان كثير من الناس يقرؤون الأخبار في طريقهم إلى العمل، وكان الأطفال "
        "ينظرون إلى النهر من النافذة. سيكون الطقس باردا غدا، لذلك طلبت الحكومة من الجميع البقاء في المنزل إن أمكن."
    ),
    "Hebrew": (
        "הרכבת יצאה מהתחנה מוקדם בבוקר. אנשים רבים קראו את החדשות בדרכם לעבודה, והילדים הסתכלו על הנהר מהחלון. "
        "מחר יהיה קר, ולכן הממשלה ביקשה מכולם להישאר בבית אם אפשר."
    ),
    "Hindi (Devanagari)": (
        "ट्रेन सुबह जल्दी स्टेशन से निकल गई। बहुत से लोग काम पर जाते समय समाचार पढ़ रहे थे, और बच्चे खिड़की से नदी को "
        "देख रहे थे। कल मौसम ठंडा रहेगा, इसलिए सरकार ने सभी से घर पर रहने को कहा है।"
    ),
    "Thai": (
        "รถไฟออกจากสถานีตั้งแต่เช้า หลายคนอ่านข่าวระหว่างทางไปทำงาน และเด็ก ๆ มองดูแม่น้ำจากหน้าต่าง "
        "พรุ่งนี้อากาศจะหนาว รัฐบาลจึงขอให้ทุกคนอยู่บ้านหากเป็นไปได้"
    ),
    "Chinese (Han)": (
        "火车一大早就离开了车站。许多人在上班的路上看新闻，孩子们望着窗外的河。"
        "明天天气会很冷，所以政府要求大家尽可能留在家里。"
    ),
    "Japanese": (
        "列車は朝早く駅を出発しました。多くの人が仕事に向かう途中でニュースを読み、子どもたちは窓から川を見ていました。"
        "明日は寒くなるため、政府はできるだけ家にいるように呼びかけています。"
    ),
    "Korean (Hangul)": (
        "기차는 아침 일찍 역을 떠났습니다. 많은 사람들이 출근길에 뉴스를 읽고 있었고, 아이들은 창밖으로 강을 "
        "바라보았습니다. 내일은 날씨가 춥기 때문에 정부는 모두에게 가능하면 집에 머물러 달라고 요청했습니다."
    ),
    "Python code": (
        "def load_settings(path: str) -> dict:\n    if not os.path.exists(path):\n        raise ValueError(f'no file "
        "{path}')\n    with open(path, encoding='utf-8') as file:\n        return {key: value for key, value in "
        "json.load(file).items() if value is not None}\n"
    ),
}
